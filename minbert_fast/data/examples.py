"""Turns a table into a task's labelled examples. No row is left out without a note."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from minbert_fast.data.rows import RAGGED, Tally, read_rows
from minbert_fast.errors import InputError


@dataclass(frozen=True)
class Labels:
    """The classes 0 to `top`, or scores from 0 to `top`."""

    column: str
    top: int
    are_classes: bool

    @property
    def classes(self) -> int:
        return self.top + 1 if self.are_classes else 0

    def parse(self, text: str) -> float | None:
        try:
            # No label reaches a thousand, so a comma can only be a decimal one.
            value = float(text.replace(",", "."))
        except ValueError:
            return None
        valid = 0 <= value <= self.top and not (self.are_classes and value != math.floor(value))
        return value if valid else None

    def __str__(self) -> str:
        return f"a {'whole ' * self.are_classes}number from 0 to {self.top}"


@dataclass
class Examples:
    texts: list[list[str]]  # One list for each text column.
    labels: np.ndarray
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> "Examples":
        return Examples([column[:count] for column in self.texts], self.labels[:count], self.notes)


class LabelledRows:
    """Streams a file's (texts, label) pairs. `skipped` and `notes` are complete at the end."""

    def __init__(self, path: Path, text_columns: tuple[str, ...], labels: Labels) -> None:
        self._path, self._text_columns, self._labels = path, text_columns, labels
        self._incomplete, self._ragged = Tally(), Tally()

    def __iter__(self) -> Iterator[tuple[list[str], float]]:
        path, labels, value = self._path, self._labels, None
        for line, values in read_rows(path, (*self._text_columns, labels.column)):
            if values is None or not all(values):
                (self._ragged if values is None else self._incomplete).add(line)
                continue
            *texts, label = values
            if (value := labels.parse(label)) is None:
                shown = json.dumps(label[:40], ensure_ascii=False)
                raise InputError(
                    f"{path}, line {line}: {labels.column} is {shown}; expected {labels}."
                )
            yield texts, value
        if value is None:
            raise InputError(f"{path}: no row has both its text and a {labels.column}")

    @property
    def skipped(self) -> int:
        return self._incomplete.count + self._ragged.count

    @property
    def notes(self) -> list[str]:
        action = f"{self._path}: skipped"
        notes = self._incomplete.notes(action, "without a label or a text")
        return notes + self._ragged.notes(action, RAGGED)


def read_examples(path: Path, text_columns: tuple[str, ...], labels: Labels) -> Examples:
    texts, values = zip(*(rows := LabelledRows(path, text_columns, labels)), strict=True)
    by_column = [list(column) for column in zip(*texts, strict=True)]
    return Examples(by_column, np.array(values), rows.notes)
