"""A sheet of an .xlsx workbook, through openpyxl. A line is a row's number in the sheet."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from minbert_fast.data.sources.table import (
    HEADER_SEARCH,
    REPEATED_HEADER,
    TITLE,
    Block,
    Header,
    Record,
    Table,
    in_blocks,
    numbered,
    plain_name,
)
from minbert_fast.errors import InputError, first_line

_Row = tuple[int, list[Any]]


class Sheet:
    def __init__(
        self, path: Path, title: str, header_line: int, names: list[str], others: list[str]
    ) -> None:
        self._path, self._title, self.header_line, self.names = path, title, header_line, names
        self.form = f"workbook, sheet {title}"
        self.notes: Sequence[str] = [
            f"read the sheet {title}, and not {other}; to read that, save it by itself"
            for other in others
        ]

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        return in_blocks(self._records(places))

    def _records(self, places: Sequence[int]) -> Iterator[Record]:
        header = Header(self.names)
        with _opened(self._path) as book:
            for line, cells in _filled_rows(book[self._title]):
                if line < self.header_line:
                    yield Record(line, None, TITLE)
                elif line == self.header_line:
                    continue
                elif self.header_line and header.is_repeated_in(cells):
                    yield Record(line, None, REPEATED_HEADER)
                else:
                    yield Record(line, [cells[at] if at < len(cells) else None for at in places])


def tables(path: Path, has_header: bool) -> Iterator[Table]:
    """Each opening row of each sheet is offered as the header."""
    with _opened(path) as book:
        sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
        openings = {x.title: list(islice(_filled_rows(x), HEADER_SEARCH)) for x in sheets}
    openings = {title: rows for title, rows in openings.items() if rows}
    for title, rows in openings.items():
        others = [other for other in openings if other != title]
        if not has_header:
            yield Sheet(path, title, 0, numbered(max(len(cells) for _, cells in rows)), others)
            continue
        for line, cells in rows:
            names = _names(cells)
            alike = [other for other in others if _shares_a_name(openings[other], names)]
            yield Sheet(path, title, line, names, alike)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # As a file, since openpyxl refuses a path by its suffix.
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # About styles, which do not matter.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield book
    except Exception as error:  # Damage comes up from its zip and XML libraries, as any type.
        raise InputError(
            f"{path} is a zip archive that does not read as an .xlsx workbook "
            f"({first_line(error)}); unpack it, or save it as .xlsx or CSV"
        ) from None


def _filled_rows(sheet: Any) -> Iterator[_Row]:
    sheet.reset_dimensions()  # Some programs state too small a size, and rows would be lost.
    for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [unescape(cell) if isinstance(cell, str) else cell for cell in row]
        if any(name.strip() for name in _names(cells)):
            yield line, cells


def _names(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _shares_a_name(rows: list[_Row], names: list[str]) -> bool:
    wanted = {plain_name(name) for name in names} - {""}
    return any(plain_name(name) in wanted for _, cells in rows for name in _names(cells))
