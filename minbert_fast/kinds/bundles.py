"""Examples that take several sequences each, such as the windows of a long text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.sampling import by_token_budget
from minbert_fast.data.tokens import Sequences
from minbert_fast.kinds.head import Encoded
from minbert_fast.model.multitask import MultitaskModel

_TOKENS_AT_ONCE = 16_384


@dataclass(frozen=True, kw_only=True)
class Bundles(Encoded):
    counts: np.ndarray  # Of each example's sequences.
    parts: np.ndarray  # What the head knows of each sequence.

    @property
    def sequences(self) -> Sequences:
        return self.inputs[0]

    @property
    def owners(self) -> np.ndarray:
        """Each sequence's example."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def lengths(self) -> np.ndarray:
        return self.by_example(self.sequences.lengths)

    @property
    def cut_rows(self) -> np.ndarray:
        return np.unique(self.owners[self.sequences.cut])

    def by_example(self, amounts: np.ndarray) -> np.ndarray:
        """Adds up whole numbers, of which each sequence has one."""
        return np.bincount(self.owners, amounts, len(self.counts)).astype(np.int64)

    def ranges(self) -> Iterator[range]:
        """Each example's sequences."""
        ends = np.cumsum(self.counts)
        return map(range, ends - self.counts, ends)

    def take(self, rows: np.ndarray) -> Self:
        counts, starts = self.counts[rows], (np.cumsum(self.counts) - self.counts)[rows]
        shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
        targets, layout = (None if x is None else x[rows] for x in (self.targets, self.layout))
        taken = self.regrouped(np.arange(counts.sum()) + shifts, counts)
        return replace(taken, targets=targets, layout=layout)

    def regrouped(self, sequences: np.ndarray, counts: np.ndarray) -> Self:
        """Those sequences, as other examples. Their parts must hold all that the loss needs."""
        inputs, parts = [self.sequences.take(sequences)], self.parts[sequences]
        return replace(self, inputs=inputs, parts=parts, counts=counts, targets=None, layout=None)

    def apart(self) -> Self:
        return self.regrouped(np.arange(len(self.parts)), np.ones(len(self.parts), np.int64))

    def each_sequence(
        self, model: MultitaskModel, compute: Callable[[Sequences, np.ndarray], Tensor]
    ) -> Tensor:
        """Joins what `compute` makes of sequences and their parts. Without gradients it takes a
        few at a time, as one example may have hundreds."""
        if torch.is_grad_enabled() or model.is_shared_out:
            return compute(self.sequences, self.parts)
        lengths = self.sequences.lengths
        groups = by_token_budget(np.arange(len(lengths)), lengths, _TOKENS_AT_ONCE)
        return torch.cat([compute(self.sequences.take(x), self.parts[x]) for x in groups])


def bundled(encoded: Encoded) -> Bundles:
    assert isinstance(encoded, Bundles)
    return encoded


def sums(values: Tensor, counts: np.ndarray) -> Tensor:
    """Of consecutive runs of so many values. On a GPU, a scatter's would have no fixed order."""
    if not len(counts):
        return values[:0]
    return torch.stack([part.sum() for part in values.split(counts.tolist())])


def beside(values: np.ndarray, outputs: Tensor) -> Tensor:
    return torch.from_numpy(values).to(outputs.device, non_blocking=True)


def chosen_tokens(sequences: Sequences, places: list[np.ndarray]) -> np.ndarray:
    """From places within each sequence to places among all of their tokens."""
    starts = zip(sequences.starts, places, strict=True)
    return np.concatenate([np.empty(0, np.int64), *(start + own for start, own in starts)])
