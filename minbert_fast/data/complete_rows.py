"""Streams the rows that have their texts and a label, and names the others."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import compress
from operator import not_
from typing import Any, Protocol

from minbert_fast.data.columns import Columns
from minbert_fast.data.rows import Rows, Tally
from minbert_fast.data.sources.memory import place_of, unit_of
from minbert_fast.data.sources.table import Remark
from minbert_fast.data.spellings import class_key, is_missing, quoted
from minbert_fast.errors import InputError, option

_MARKERS_NAMED = 5
_SPELLINGS_CACHED = 10_000


class Parser(Protocol):
    """Of a task's labels."""

    def parse(self, text: str) -> Any: ...

    def why_not(self, text: str) -> str: ...


class CompleteRows:
    """Streams each row's line, texts and label. `skipped` and `notes` are complete at the end."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._rows = Rows(columns, [*columns.texts, *columns.labels])
        self._ignored = {class_key(label) for label in columns.reading.ignored_labels}
        self._incomplete, self._unlabelled = Tally(), Tally()
        self._markers: dict[str, None] = {}

    def __iter__(self) -> Iterator[tuple[int, list[str], str]]:
        count = len(self.columns.texts)
        for lines, columns in self.blocks():
            for line, *values in zip(lines, *columns, strict=True):
                yield line, values[:count], "".join(values[count:])

    def blocks(self) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
        """Some rows' lines, and their values by column: the texts, and then any label."""
        is_empty = True
        for lines, columns in self._rows.blocks():
            if not all(map(all, columns)):
                are_complete = list(map(all, zip(*columns, strict=True)))
                for line in compress(lines, map(not_, are_complete)):
                    self._incomplete.add(line)
                lines = list(compress(lines, are_complete))
                columns = [list(compress(column, are_complete)) for column in columns]
            if lines and columns:
                is_empty = False
                yield lines, columns
        if is_empty:
            raise self.nothing_left()

    def with_targets(self, labels: Parser) -> Iterator[tuple[int, list[str], Any]]:
        """The rows that have a label, and what it is to a model."""
        is_unlabelled = lru_cache(_SPELLINGS_CACHED)(lambda x: self.is_unlabelled(x, labels))
        is_empty = True
        for line, texts, label in self:
            if is_unlabelled(label):
                self.skip_unlabelled(line, label)
            else:
                is_empty = False
                yield line, texts, self.target(labels, line, label)
        if is_empty:
            raise self.nothing_left()

    def with_cells(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's line, texts and label cells, for a task where an empty cell has a meaning."""
        count = len(self.columns.texts)
        for line, values in self._rows:
            if values is None:
                continue
            texts, cells = values[:count], values[count:]
            if not all(texts):
                self._incomplete.add(line)
            elif cells and self._ignored and class_key(cells[0]) in self._ignored:
                self.skip_unlabelled(line, cells[0])
            else:
                yield line, texts, cells

    def note(self, line: int, remark: Remark) -> None:
        self._rows.note(line, remark)

    def is_unlabelled(self, label: str, labels: Parser | None) -> bool:
        if class_key(label) in self._ignored:
            return True
        return is_missing(label) and (labels is None or labels.parse(label) is None)

    def skip_unlabelled(self, line: int, label: str) -> None:
        self._unlabelled.add(line)
        self._markers[label] = None

    def target(self, labels: Parser, line: int, label: str) -> Any:
        if (value := labels.parse(label)) is None:
            fault = f"{self.columns.label} is {labels.why_not(label)}"
            raise InputError(
                f"{place_of(self.columns.path, line)}: {fault}; {option('ignore_label')} leaves "
                "such rows out"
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
        action, unit = f"{self.columns.path}: skipped", unit_of(self.columns.path)
        markers = " or ".join(map(quoted, list(self._markers)[:_MARKERS_NAMED]))
        return [
            *self._incomplete.notes(action, "without a label or a text", unit),
            *self._unlabelled.notes(action, f"with {markers} for no label", unit),
            *self._rows.notes(),
        ]
