"""Turns a table into a task's labelled examples. No row is left out without a note."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from minbert_fast.data.columns import Columns
from minbert_fast.data.inferring import infer_labels
from minbert_fast.data.label_doubts import doubts
from minbert_fast.data.labels import MAX_CLASSES, Labels
from minbert_fast.data.long_texts import LONG, LongText, Shelf, Text
from minbert_fast.data.rows import Rows, Tally
from minbert_fast.data.spellings import class_key, is_missing, quoted, score
from minbert_fast.errors import InputError

_MARKERS_NAMED = 5


@dataclass
class Examples:
    path: Path
    texts: list[list[Text]]  # One list for each text column.
    labels: np.ndarray
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self) -> Iterator[tuple[Text, ...]]:
        return zip(*self.texts, strict=True)

    def class_counts(self, labels: Labels) -> dict[str, int]:
        counts = np.bincount(self.labels.astype(np.int64), minlength=labels.classes)
        return dict(zip(labels.names, counts.tolist(), strict=True))

    def first(self, count: int | None) -> "Examples":
        texts = [column[:count] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[:count], lines=self.lines[:count])

    def take(self, rows: np.ndarray) -> "Examples":
        texts = [[column[row] for row in rows.tolist()] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[rows], lines=self.lines[rows])

    def split(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and `fraction` of the examples. Rows with the same texts stay together."""
        numbers: dict[tuple[Text, ...], int] = {}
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
        self.columns = columns
        self._rows = Rows(columns, [*columns.texts, *filter(None, [columns.label])])
        self._ignored = {class_key(label) for label in columns.reading.ignored_labels}
        self._incomplete, self._unlabelled = Tally(), Tally()
        self._markers: dict[str, None] = {}

    def __iter__(self) -> Iterator[tuple[int, list[str], str]]:
        has_label, is_empty = bool(self.columns.label), True
        for line, values in self._rows:
            if values is None:
                continue
            if not all(values):
                self._incomplete.add(line)
                continue
            is_empty = False
            label = values.pop() if has_label else ""
            yield line, values, label
        if is_empty:
            raise self.nothing_left()

    def with_targets(self, labels: Labels) -> Iterator[tuple[int, list[str], float]]:
        """The rows that have a label, and what it is to a model."""
        is_unlabelled = lru_cache(MAX_CLASSES)(lambda x: self.is_unlabelled(x, labels))
        is_empty = True
        for line, texts, label in self:
            if is_unlabelled(label):
                self.skip_unlabelled(line, label)
            else:
                is_empty = False
                yield line, texts, self.target(labels, line, label)
        if is_empty:
            raise self.nothing_left()

    def is_unlabelled(self, label: str, labels: Labels | None) -> bool:
        if class_key(label) in self._ignored:
            return True
        return is_missing(label) and (labels is None or labels.parse(label) is None)

    def skip_unlabelled(self, line: int, label: str) -> None:
        self._unlabelled.add(line)
        self._markers[label] = None

    def target(self, labels: Labels, line: int, label: str) -> float:
        if (value := labels.parse(label)) is None:
            fault = replace(labels, column=self.columns.label).why_not(label)
            raise InputError(
                f"{self.columns.path}, line {line}: {fault}; --ignore-label leaves such rows out"
            )
        return value

    def nothing_left(self) -> InputError:
        wanted = f"both its text and a {self.columns.label}" if self.columns.label else "a text"
        return InputError("; ".join([f"{self.columns.path}: no row has {wanted}", *self.notes]))

    @property
    def skipped(self) -> int:
        return self._incomplete.count + self._unlabelled.count + self._rows.skipped

    @property
    def notes(self) -> list[str]:
        action = f"{self.columns.path}: skipped"
        markers = " or ".join(map(quoted, list(self._markers)[:_MARKERS_NAMED]))
        return [
            *self._incomplete.notes(action, "without a label or a text"),
            *self._unlabelled.notes(action, f"with {markers} for no label"),
            *self._rows.notes(),
        ]


def read_examples(
    rows: CompleteRows, labels: Labels | None, kind: str | None = None
) -> tuple[Examples, Labels]:
    """Without `labels`, it works them out from the file and `kind`."""
    path, column = rows.columns.path, rows.columns.label
    texts: list[list[Text]] = [[] for _ in rows.columns.texts]
    lines, spellings, words, shelf = array("q"), [], 0, Shelf()
    first_lines: dict[str, int] = {}
    for line, values, label in rows:
        if label not in first_lines:
            first_lines[label] = line
            if labels and not rows.is_unlabelled(label, labels):
                rows.target(labels, line, label)
            # Well past the limit, as one class may have several spellings.
            elif (words := words + (score(label) is None)) > 4 * MAX_CLASSES:
                break
        for each, value in zip(texts, values, strict=True):
            each.append(value if len(value) < LONG else LongText(value, shelf))
        lines.append(line)
        spellings.append(label)

    unlabelled = _unlabelled(rows, first_lines, labels)
    first_lines = {label: line for label, line in first_lines.items() if label not in unlabelled}
    if unlabelled:
        for line, label in zip(lines, spellings, strict=True):
            if label in unlabelled:
                rows.skip_unlabelled(line, label)
    if not first_lines:
        raise rows.nothing_left()
    notes = rows.notes
    if labels is None:
        try:
            labels = infer_labels(str(path), column, first_lines, kind)
        except InputError as error:  # The rows that were left out may be the cause.
            raise InputError("; ".join([str(error), *notes])) from None
        counts = Counter(label for label in spellings if label not in unlabelled)
        notes += [f"{path}: {note}" for note in doubts(labels, counts)]
    targets = {label: rows.target(labels, line, label) for label, line in first_lines.items()}
    encoded = np.array([targets.get(label, np.nan) for label in spellings], dtype=float)
    examples = Examples(path, texts, encoded, np.array(lines), notes)
    return examples.take(np.flatnonzero(~np.isnan(encoded))) if unlabelled else examples, labels


def _unlabelled(rows: CompleteRows, spellings: Collection[str], labels: Labels | None) -> set[str]:
    if labels is None and "+" in spellings:
        labels = Labels("", ("+", "-"))  # Beside a plus, a minus is a class.
    return {label for label in spellings if rows.is_unlabelled(label, labels)}
