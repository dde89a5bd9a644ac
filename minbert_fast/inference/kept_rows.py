"""Every row of a file, sound or not, as `predict` and `embed` give a result for each."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from minbert_fast.data.columns import Columns
from minbert_fast.data.rows import Row, Rows, Tally
from minbert_fast.errors import InputError
from minbert_fast.inference.output import as_text
from minbert_fast.inference.overlap import chunks
from minbert_fast.progress import counting


class KeptRows:
    def __init__(self, source: Rows, path: object) -> None:
        # Reading one finds a fault in the file before anything is written.
        if (first := next(rows := iter(source), None)) is None:
            raise InputError(f"{path}: no text in it")
        self._path, self._rows, self._empty = path, chain([first], rows), Tally()

    def chunks(self, texts: int, shows_count: bool = True) -> Iterator[list[Row]]:
        for chunk in chunks(counting(self._rows, shows_count)):
            for line, values in chunk:
                if values and not all(values[:texts]):
                    self._empty.add(line)
            yield chunk

    @property
    def notes(self) -> list[str]:
        return self._empty.notes(f"{self._path}: kept", "with an empty text")


class Named(NamedTuple):
    line: int
    name: str
    texts: list[str] | None  # None where the row is damaged.


class NamedRows:
    """A row's name is in the first of the `ids` that the file has, or else its number from 0."""

    def __init__(self, columns: Columns, ids: Sequence[str]) -> None:
        self._ids = columns.first_present(ids)
        self._source = Rows(columns, [*columns.texts, *self._ids])
        self._kept = KeptRows(self._source, columns.path)
        self._columns, self._formulas = columns, Tally()

    def named_chunks(self) -> Iterator[list[Named]]:
        count, number, last_id = len(self._columns.texts), 0, "0"
        for chunk in self._kept.chunks(count, shows_count=not sys.stdout.isatty()):
            named = []
            for line, values in chunk:
                if self._ids and values:
                    name = values[-1].strip()
                    last_id = name or last_id
                else:
                    # Among ids that are numbers, a damaged row's number would pass for one.
                    name = "" if self._ids and last_id.isdecimal() else str(number)
                named.append(Named(line, name, values and values[:count]))
                number += 1
            yield named

    def as_text(self, line: int, given: list[Any]) -> list[Any]:
        """The cells that are printed for a row."""
        if (cells := list(map(as_text, given))) != given:
            self._formulas.add(line)
        return cells

    @property
    def notes(self) -> list[str]:
        action, cause = f"{self._columns.path}: put a ' in", "where a cell would read as a formula"
        quoted = self._formulas.notes(action, cause)
        return self._source.notes("gave no prediction for") + self._kept.notes + quoted
