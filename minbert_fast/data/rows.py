"""Streams a table's columns as text, and counts the rows that need a note."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minbert_fast.data.columns import Columns
from minbert_fast.data.sources.memory import place_of, unit_of
from minbert_fast.data.sources.table import REPEATED_HEADER, TITLE, Remark
from minbert_fast.data.text import MAX_CHARACTERS, too_long
from minbert_fast.errors import counted

_LINES_NAMED = 5
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_MENDED = Remark("kept", "with half a character, which was replaced")


class Row(NamedTuple):
    line: int
    values: list[str] | None  # None where it is damaged.


@dataclass
class Tally:
    """Counts rows of some kind, and keeps the first few of their lines."""

    count: int = 0
    lines: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, lines: Iterable[int]) -> "Tally":
        tally = cls()
        for line in lines:
            tally.add(line)
        return tally

    def add(self, line: int) -> None:
        self.count += 1
        if self.count <= _LINES_NAMED:
            self.lines.append(int(line))

    def notes(self, action: str, kind: str, unit: str = "line") -> list[str]:
        if not self.count:
            return []
        places = ", ".join(map(str, self.lines))
        if self.count > _LINES_NAMED:
            places += ", ..."
        units = unit if self.count == 1 else f"{unit}s"
        return [f"{action} {counted(self.count, 'row')} {kind} ({units} {places})"]


def whole_characters(text: str) -> str:
    """JSON and Python can hold half of an emoji, which no tokenizer or file takes."""
    return text if text.isascii() else _HALF_A_CHARACTER.sub("\ufffd", text)


def cell_text(cell: Any) -> str:
    """Empty for a missing value. Lists, objects and truth values are spelt as in JSON."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool | list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell).strip()


def _texts(cells: Sequence[Any]) -> list[str]:
    return list(map(str.strip if set(map(type, cells)) == {str} else cell_text, cells))


def _with_spaces(cells: Sequence[Any]) -> list[str]:
    return [x if isinstance(x, str) and x.strip() else cell_text(x) for x in cells]


class Rows:
    """The values of `names` in each row. The counts and notes are complete at the end."""

    def __init__(self, columns: Columns, names: Sequence[str]) -> None:
        self._columns = columns
        self._places = [place for name in names if (place := columns.place(name)) is not None]
        self._tallies: defaultdict[Remark, Tally] = defaultdict(Tally)

    def __iter__(self) -> Iterator[Row]:
        for lines, columns in self.blocks():
            rows = zip(*columns, strict=True) if columns else [()] * len(lines)
            yield from (Row(line, list(row) or None) for line, row in zip(lines, rows, strict=True))

    def blocks(self) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
        """Some rows' lines, and their values by column. Damaged rows have no columns."""
        read = _with_spaces if self._columns.keeps_spaces else _texts
        for lines, cells, remark in self._columns.table.blocks(self._places):
            if remark:
                for line in lines:
                    self.note(line, remark)
            if cells is not None:
                yield lines, self._checked(lines, [read(column) for column in cells])
            elif remark not in (TITLE, REPEATED_HEADER):
                yield lines, []

    def note(self, line: int, remark: Remark) -> None:
        self._tallies[remark].add(line)

    def _checked(self, lines: Sequence[int], columns: list[list[str]]) -> list[list[str]]:
        joined = "".join(map("".join, columns))
        has_halves = not joined.isascii() and _HALF_A_CHARACTER.search(joined)
        if len(joined) > MAX_CHARACTERS or has_halves:
            for line, *values in zip(lines, *columns, strict=True):
                if max(map(len, values)) > MAX_CHARACTERS:
                    raise too_long(place_of(self._columns.path, line))
                if has_halves and _HALF_A_CHARACTER.search("".join(values)):
                    self.note(line, _MENDED)
        return [list(map(whole_characters, each)) for each in columns] if has_halves else columns

    @property
    def skipped(self) -> int:
        """Below the header."""
        return sum(
            tally.count
            for remark, tally in self._tallies.items()
            if remark.action == "skipped" or remark == REPEATED_HEADER
        )

    def notes(self, for_damaged: str = "skipped") -> list[str]:
        notes = list(self._columns.table.notes)
        for (action, kind), tally in self._tallies.items():
            done = for_damaged if action == "skipped" else action
            notes += tally.notes(done, kind, unit_of(self._columns.path))
        return [f"{self._columns.path}: {note}" for note in notes]
