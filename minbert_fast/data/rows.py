"""Streams the values of a table's columns, and counts the rows that need a note."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minbert_fast.data.columns import Columns
from minbert_fast.data.text import MAX_CHARACTERS, too_long

_LINES_NAMED = 5


class Row(NamedTuple):
    line: int
    values: list[str] | None  # None where it is malformed.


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

    def notes(self, action: str, kind: str) -> list[str]:
        plural, more = "s" * (self.count > 1), ", ..." * (self.count > _LINES_NAMED)
        lines = f"line{plural} {', '.join(map(str, self.lines))}{more}"
        return [f"{action} {self.count} row{plural} {kind} ({lines})"] if self.count else []


def malformed(columns: Columns) -> str:
    """What is wrong with such a row of this file."""
    is_json = columns.table.form == "JSON Lines"
    return "with no JSON object" if is_json else "with too many or too few fields"


def read_rows(columns: Columns, names: Sequence[str]) -> Iterator[Row]:
    """The values of `names` in each row that is not blank. An absent column's are empty."""
    places = [columns.place(name) for name in names]
    for line, cells in columns.table.records():
        if cells is None:
            yield Row(line, None)
            continue
        texts = [(cell or "").strip() for cell in cells]
        if any(texts):
            values = ["" if place is None else texts[place] for place in places]
            if max(map(len, values)) > MAX_CHARACTERS:
                raise too_long(f"{columns.path}, line {line}")
            yield Row(line, values)
