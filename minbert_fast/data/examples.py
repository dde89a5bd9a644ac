"""Turns a table into a task's labelled examples. No row is left out without a note."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from minbert_fast.data.columns import Columns
from minbert_fast.data.labels import MAX_CLASSES, Labels, infer_labels, number
from minbert_fast.data.rows import Tally, malformed, read_rows
from minbert_fast.errors import InputError


@dataclass
class Examples:
    path: Path
    texts: list[list[str]]  # One list for each text column.
    labels: np.ndarray
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self) -> Iterator[tuple[str, ...]]:
        return zip(*self.texts, strict=True)

    def first(self, count: int | None) -> "Examples":
        texts = [column[:count] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[:count], lines=self.lines[:count])

    def take(self, rows: np.ndarray) -> "Examples":
        texts = [[column[row] for row in rows.tolist()] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[rows], lines=self.lines[rows])

    def split(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and `fraction` of the examples. Rows with the same texts stay together."""
        numbers: dict[tuple[str, ...], int] = {}
        groups = np.array([numbers.setdefault(row, len(numbers)) for row in self.rows()])
        if len(numbers) < 2:
            raise InputError(f"{self.path}: one example is too few to set any aside as dev")
        count = min(max(1, round(fraction * len(numbers))), len(numbers) - 1)
        is_aside = np.random.default_rng(seed).permutation(len(numbers))[groups] < count
        return self.take(np.flatnonzero(~is_aside)), self.take(np.flatnonzero(is_aside))

    def lines_also_in(self, other: "Examples") -> Tally:
        own = set(self.rows())
        shared = {row for row in other.rows() if row in own}
        return Tally.of(n for n, row in zip(self.lines, self.rows(), strict=True) if row in shared)


class CompleteRows:
    """Streams each row's line, texts and label. `skipped` and `notes` are complete at the end."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self._incomplete, self._malformed = columns, Tally(), Tally()

    def __iter__(self) -> Iterator[tuple[int, list[str], str]]:
        columns, is_empty = self.columns, True
        for line, values in read_rows(columns, [*columns.texts, *filter(None, [columns.label])]):
            if values is None or not all(values):
                (self._malformed if values is None else self._incomplete).add(line)
                continue
            is_empty = False
            yield line, values[: len(columns.texts)], values[-1] if columns.label else ""
        if is_empty:
            wanted = f"both its text and a {columns.label}" if columns.label else "a text"
            raise InputError("; ".join([f"{columns.path}: no row has {wanted}", *self.notes]))

    def target(self, labels: Labels, line: int, label: str) -> float:
        if (value := labels.parse(label)) is None:
            fault = replace(labels, column=self.columns.label).why_not(label)
            raise InputError(f"{self.columns.path}, line {line}: {fault}.")
        return value

    @property
    def skipped(self) -> int:
        return self._incomplete.count + self._malformed.count

    @property
    def notes(self) -> list[str]:
        action = f"{self.columns.path}: skipped"
        notes = self._incomplete.notes(action, "without a label or a text")
        return notes + self._malformed.notes(action, malformed(self.columns))


def read_examples(
    rows: CompleteRows, labels: Labels | None, kind: str | None = None
) -> tuple[Examples, Labels]:
    """Without `labels`, it works them out from the file and `kind`."""
    path, column = rows.columns.path, rows.columns.label
    texts: list[list[str]] = [[] for _ in rows.columns.texts]
    lines, spellings, words = array("q"), [], 0
    first_lines: dict[str, int] = {}
    for line, values, label in rows:
        if label not in first_lines:
            first_lines[label] = line
            if labels:
                rows.target(labels, line, label)
            # Well past the limit, as one class may have several spellings.
            elif (words := words + (number(label) is None)) > 4 * MAX_CLASSES:
                break
        for each, value in zip(texts, values, strict=True):
            each.append(value)
        lines.append(line)
        spellings.append(label)
    labels = labels or infer_labels(str(path), column, first_lines, kind)
    targets = {label: rows.target(labels, line, label) for label, line in first_lines.items()}
    encoded = np.array([targets[label] for label in spellings], dtype=float)
    return Examples(path, texts, encoded, np.array(lines), rows.notes), labels
