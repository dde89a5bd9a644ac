"""Tokenised texts in flat arrays, and packed batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np


@dataclass(frozen=True)
class Sequences:
    """Token ids and types of many sequences, end to end."""

    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    # Whether each was cut to fit. Empty in a batch.
    cut: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def positions(self, origin: int | None) -> np.ndarray:
        if origin is None and len(self) == 1:
            return np.arange(len(self.ids))
        if origin is None:
            return np.arange(len(self.ids)) - np.repeat(self.starts, self.lengths)
        is_counted = self.ids != origin
        counts = np.concatenate([[0], np.cumsum(is_counted)])
        within = counts[1:] - np.repeat(counts[self.starts], self.lengths)
        return np.where(is_counted, origin + within, origin)

    def take(self, rows: np.ndarray) -> "Sequences":
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        index = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        return Sequences(self.ids[index], self.types[index], lengths)


def join(parts: Sequence[Sequences]) -> Sequences:
    if len(parts) == 1:
        return parts[0]
    return Sequences(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.types for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.cut for part in parts]),
    )


def column_groups[Column](columns: list[Column], separate: bool) -> list[list[Column]]:
    """The columns of each of a head's inputs: one input for each text, or one for them all."""
    return [[column] for column in columns] if separate else [columns]


def example_lengths(inputs: Sequence[Sequences]) -> np.ndarray:
    """Each example's tokens, over all of a head's inputs."""
    return reduce(np.add, (each.lengths for each in inputs))


def cut_examples(inputs: Sequence[Sequences]) -> np.ndarray:
    """The rows that were cut to fit in any of a head's inputs."""
    return reduce(np.logical_or, (each.cut for each in inputs)).nonzero()[0]
