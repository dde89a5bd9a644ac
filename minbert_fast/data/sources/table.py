"""What every format's reader gives."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, zip_longest
from typing import Any, NamedTuple, Protocol

HEADER_SEARCH = 30  # A header is among this many filled lines at the top.
BLOCK_ROWS = 256


class Remark(NamedTuple):
    """Why some rows need a note, as in: `action` 3 rows `kind`."""

    action: str
    kind: str


class Record(NamedTuple):
    line: int  # Where it starts. In a format without lines, the row's number from 1.
    cells: Sequence[Any] | None  # As the format types them. None where the row is damaged.
    remark: Remark | None = None  # A damaged row always has one.


class Block(NamedTuple):
    """Records with the same remark, by column. Python is too slow to take a million one by one."""

    lines: Sequence[int]
    columns: Sequence[Sequence[Any]] | None
    remark: Remark | None = None


def in_blocks(records: Iterable[Record]) -> Iterator[Block]:
    for (is_damaged, remark), alike in groupby(records, lambda x: (x.cells is None, x.remark)):
        while batch := list(islice(alike, BLOCK_ROWS)):
            lines, rows, _ = zip(*batch, strict=True)
            yield Block(
                lines, None if is_damaged else list(zip_longest(*rows, fillvalue="")), remark
            )


class Table(Protocol):
    form: str  # As `inspect` prints it.
    names: list[str]
    header_line: int  # 0 where no line holds the names.
    notes: Sequence[str]  # On what the file holds beside this table.

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """The cells of those columns, for each row that is not blank."""


# Lines that are named in a note, and are not rows: they get no prediction either.
TITLE = Remark("ignored", "above the header")
REPEATED_HEADER = Remark("ignored", "with the header again")


def numbered(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def plain_name(name: str) -> str:
    return name.strip().casefold()


class Header:
    """Knows itself further down, where files were joined."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [plain_name(name) for name in names]
        self._place = max(range(len(names)), key=lambda place: (bool(names[place].strip()), place))
        self._longest = 2 * len(names[self._place]) + 2

    def may_be_in(self, columns: Sequence[Sequence[str]]) -> bool:
        if self._place >= len(columns):
            return False
        short = (cell for cell in set(columns[self._place]) if len(cell) <= self._longest)
        return self._names[self._place] in map(plain_name, short)

    def is_repeated_in(self, cells: Sequence[Any]) -> bool:
        cell = cells[self._place] if self._place < len(cells) else None
        if not isinstance(cell, str) or len(cell) > self._longest:
            return False
        # In one column, the word "text" may well be a text.
        if plain_name(cell) != self._names[self._place] or len(self._names) == 1:
            return False
        # The second file may have brought its byte-order mark.
        found = (plain_name(str(each or "").lstrip("\ufeff").strip('"')) for each in cells)
        return all(cell == name for cell, name in zip(found, self._names, strict=False))
