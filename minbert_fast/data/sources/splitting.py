"""Splits delimited lines into rows. docs/files.md states the rules."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from minbert_fast.data.sources.habits import Habits
from minbert_fast.data.sources.table import BLOCK_ROWS, Block, Record, Remark, in_blocks
from minbert_fast.data.text import MAX_CHARACTERS

_LINES_COMPARED = 200
_RAGGED = Remark("skipped", "with too many or too few fields")
_MISQUOTED = Remark("skipped", "with a quote that is not closed or not doubled")
_QUOTE_AS_TEXT = Remark("kept", "with a stray quote, as part of the text")
_HOLDS_ROWS = Remark(
    "kept", "with a quoted cell that holds what look like rows; if they are, remove its quote"
)
_OTHER_WIDTH = Remark("kept", "with more or fewer fields than the opening rows")


class CellTooLong(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


class Lines:
    """Feeds `csv.reader`, and can take back lines that it has read."""

    def __init__(self, lines: Iterable[str], number: int = 1) -> None:
        self._rest, self._again = iter(lines), deque[str]()
        self.number = number  # Of the first line in `taken`.
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._rest)
        self.taken.append(line)
        return line

    def take(self, count: int) -> None:
        while self._again and len(self.taken) < count:
            self.taken.append(self._again.popleft())
        self.taken.extend(islice(self._rest, count - len(self.taken)))

    def give_back(self, keep: int) -> None:
        self._again.extendleft(reversed(self.taken[keep:]))
        del self.taken[keep:]

    def move_on(self) -> None:
        self.number += len(self.taken)
        self.taken.clear()


def strict_reader(lines: Iterable[str], separator: str, escape: str = "") -> Iterator[list[str]]:
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    return csv.reader(
        lines, delimiter=separator, escapechar=escape or None, skipinitialspace=True, strict=True
    )


def split_plainly(line: str, separator: str) -> list[str]:
    """With quotes as text."""
    return line.rstrip("\r\n").split(separator)


def split_alone(line: str, separator: str) -> list[str]:
    try:
        return next(strict_reader([line], separator))
    except csv.Error:
        return split_plainly(line, separator)


@dataclass(frozen=True)
class Shape:
    """What a file's opening rows show."""

    separator: str
    width: int
    least: int  # Fewer than `width` where the last columns have no name.
    may_be_ragged: bool
    quotes_its_cells: bool  # As a CSV library does.
    stray_quotes: int
    rows: list[list[str]]

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self.least and not "".join(cells[self.width :]).strip()


class Splitter:
    def __init__(self, lines: Lines, shape: Shape, reread: Callable[[], Iterator[str]]) -> None:
        self._lines, self._shape, self._reread = lines, shape, reread
        self._separator, self._habits = shape.separator, Habits(shape.rows)
        # Tab-separated files are often written with no quoting at all.
        self._may_be_plain = shape.separator == "\t" and not shape.quotes_its_cells
        self._is_plain = self._may_be_plain and shape.stray_quotes > 0
        self._follows_open_quote = False

    def blocks(self) -> Iterator[Block]:
        lines = self._lines
        while True:
            lines.take(BLOCK_ROWS)
            if not lines.taken:
                return
            end = lines.number + len(lines.taken)
            if columns := self._usual_rows():
                yield Block(range(lines.number, end), columns)
                lines.move_on()
            else:
                lines.give_back(0)
                yield from in_blocks(self._one_by_one(end))

    def _usual_rows(self) -> list[tuple[str, ...]] | None:
        """The taken lines by column, if each is a whole row that needs no second look."""
        taken = self._lines.taken
        if self._follows_open_quote or (self._is_plain and '"' in "".join(taken)):
            return None
        try:
            rows = list(strict_reader(taken, self._separator))
        except csv.Error:
            return None
        if len(rows) < len(taken) or set(map(len, rows)) != {self._shape.width}:
            return None
        columns = list(zip(*rows, strict=True))
        if not any(all(map(str.strip, column)) for column in columns):  # A row may be blank.
            return None
        self._habits.add(*rows)
        return columns

    def _one_by_one(self, end: int) -> Iterator[Record]:
        """The rows that start before the line `end`."""
        lines, width = self._lines, self._shape.width
        reader, taken = strict_reader(lines, self._separator), lines.taken
        while True:
            lines.move_on()
            if lines.number >= end:
                return
            cells: list[str] | None
            try:
                cells = next(reader)
            except csv.Error as error:
                cells = None
                if "field limit" in str(error) and self._is_one_long_cell():
                    raise CellTooLong(lines.number) from None
            if cells is not None and not any(map(str.strip, cells)):
                if width == 1 and '"' in taken[0]:  # How a library writes an empty text.
                    yield Record(lines.number, [""])
                continue
            is_usual = cells is not None and len(cells) == width and len(taken) == 1
            if is_usual and not self._follows_open_quote and not self._is_plain:
                remark = None
            else:
                cells, remark = self._settle(cells)
            if cells is not None:
                self._follows_open_quote = False
                self._habits.add(cells)
            yield Record(lines.number, cells, remark)

    def _settle(self, cells: list[str] | None) -> tuple[list[str] | None, Remark | None]:
        """Leaves the row's own lines taken."""
        taken = self._lines.taken
        if cells is not None and self._shape.fits(cells):
            return self._one_line(cells) if len(taken) == 1 else self._many_lines(cells)
        if '"' not in taken[0]:
            return self._ragged(cells or [])
        is_closed = cells is not None and (len(taken) == 1 or self._is_one_row(taken))
        own_lines = len(taken) if is_closed else 1
        if (other := self._in_another_dialect()) is not None:
            return other, None
        self._lines.give_back(0)
        deque(islice(self._lines, own_lines), maxlen=0)
        plain = split_plainly(taken[0], self._separator)
        if cells is not None and is_closed and not (self._is_plain and own_lines == 1):
            return self._ragged(cells)
        if self._may_be_plain:
            return (plain, None) if self._shape.fits(plain) else self._ragged(plain)
        is_row = self._shape.fits(plain) and self._habits.are_kept_by(plain) is not False
        if is_row and not self._shape.quotes_its_cells and not self._follows_open_quote:
            return plain, _QUOTE_AS_TEXT
        self._follows_open_quote = self._shape.width > 1
        return None, _MISQUOTED

    def _one_line(self, cells: list[str]) -> tuple[list[str] | None, Remark | None]:
        line = self._lines.taken[0]
        if self._is_plain and '"' in line and not self._is_properly_quoted(line, cells):
            return split_plainly(line, self._separator), None
        if self._follows_open_quote:
            # The rest of the damaged cell: its last line, or a sentence that has a comma.
            is_prose = self._is_prose(line, cells)
            if is_prose or (line.count('"') % 2 and self._shape.quotes_its_cells):
                self._follows_open_quote = is_prose
                return None, _MISQUOTED
        if len(cells) > self._shape.width and self._is_prose(line, cells):
            return None, _RAGGED  # A separator in its text, and no label.
        return cells + [""] * (self._shape.width - len(cells)), None

    def _is_prose(self, line: str, cells: list[str]) -> bool:
        return f"{self._separator} " in line and self._habits.are_kept_by(cells) is False

    def _is_properly_quoted(self, line: str, cells: list[str]) -> bool:
        """In a file with stray quotes, those that a cell would not need are text too."""
        plain = split_plainly(line, self._separator)
        changed = [cell for cell, raw in zip(cells, plain, strict=False) if cell != raw.lstrip(" ")]
        return len(plain) != len(cells) or (bool(changed) and all('"' in x for x in changed))

    def _many_lines(self, cells: list[str]) -> tuple[list[str] | None, Remark | None]:
        """One cell with line breaks, or stray quotes in two rows."""
        taken = self._lines.taken
        cells = cells + [""] * (self._shape.width - len(cells))
        rows = self._rows_among(taken)
        if not rows:
            return cells, None
        first = split_plainly(taken[0], self._separator)
        if self._may_be_plain:
            is_sure = self._shape.stray_quotes > 1
            if is_sure or self._are_surely_rows(taken):
                self._lines.give_back(1)
                if not self._shape.fits(first):
                    return None, _MISQUOTED
                return first, None if is_sure else _QUOTE_AS_TEXT
        is_familiar = self._habits.are_kept_by_most(rows)
        looks_like_rows = is_familiar or len(rows) == len(taken) > (2 if is_familiar is None else 4)
        return cells, _HOLDS_ROWS if looks_like_rows else None

    def _are_surely_rows(self, lines: list[str]) -> bool:
        """In a file that a library may have written, one unfamiliar line speaks for a cell."""
        rows = [split_plainly(line, self._separator) for line in lines if line.strip()]
        if '""' in "".join(lines) or not all(map(self._shape.fits, rows)):
            return False
        verdicts = {self._habits.are_kept_by(row) for row in rows}
        return verdicts == {True} or (False not in verdicts and len(rows) > 4)

    def _ragged(self, cells: list[str]) -> tuple[list[str] | None, Remark | None]:
        surplus = len(cells) - self._shape.width
        is_shifted = surplus > 0 and self._habits.are_shifted_in(cells, surplus)
        if self._shape.may_be_ragged and not is_shifted:
            return cells, _OTHER_WIDTH
        return None, _RAGGED

    def _in_another_dialect(self) -> list[str] | None:
        """With \\" for a quote, as Spark and R write it, or with spaces after a closing quote."""
        if self._is_plain:
            return None
        text, separator = "".join(self._lines.taken), self._separator
        padding = re.compile(rf'(?<!")" +(?={re.escape(separator)}|\r|$)')
        readers = []
        if '\\"' in text:
            readers.append(strict_reader(self._lines, separator, "\\"))
        if padding.search(text):
            readers.append(strict_reader((padding.sub('"', x) for x in self._lines), separator))
        for reader in readers:
            self._lines.give_back(0)
            try:
                cells = next(reader)
            except csv.Error:
                continue
            taken = self._lines.taken
            if len(cells) == self._shape.width and (len(taken) == 1 or self._is_one_row(taken)):
                return cells
        return None

    def _rows_among(self, lines: list[str]) -> list[list[str]]:
        """The lines that would each be a row, if most would."""
        split = split_plainly if self._may_be_plain else split_alone
        filled = [split(line, self._separator) for line in lines if line.strip()]
        shape = self._shape
        rows = [
            x for x in filled if shape.fits(x) or (shape.may_be_ragged and len(x) > shape.width)
        ]
        return rows if 2 * len(rows) > len(filled) and shape.width > 1 else []

    def _is_one_row(self, lines: list[str]) -> bool:
        """Whether the quote that closes a cell of many lines belongs to it, and to no later row."""
        opens_a_cell = re.search(rf'(^|{re.escape(self._separator)})"', lines[-1])
        is_first_quote = opens_a_cell and '"' not in lines[-1][: opens_a_cell.start()]
        holds_a_row = any(self._is_a_row(line) for line in lines[1:-1])
        return not is_first_quote and not holds_a_row

    def _is_a_row(self, line: str) -> bool:
        cells = split_alone(line, self._separator)
        is_wide = len(cells) == self._shape.width > 1
        return is_wide and self._habits.are_kept_by(cells) is not False

    def _is_one_long_cell(self) -> bool:
        """Whether a quote that is still open at the limit is closed later, and is no stray one."""
        taken, lines = self._lines.taken, self._reread()
        # The opening rows may lie inside this very cell, so only earlier ones are trusted.
        before = deque(islice(lines, self._lines.number - 1), maxlen=_LINES_COMPARED)
        habits = Habits(self._rows_among(list(before)[1:]))
        if habits.are_kept_by_most(self._rows_among(taken[1:_LINES_COMPARED])):
            return False
        separator = re.escape(self._separator)
        for line in islice(lines, len(taken) - 1, None):
            if '"' in (single := line.replace('""', "")):
                return bool(re.match(rf'[^"]*"({separator}|\r|$)', single))
        return False
