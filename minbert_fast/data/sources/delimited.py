"""Text with separators: finds the separator, the header and the shape of the rows."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from minbert_fast.data.sources.splitting import (
    CellTooLong,
    Lines,
    Shape,
    Splitter,
    split_plainly,
    strict_reader,
)
from minbert_fast.data.sources.table import (
    HEADER_SEARCH,
    REPEATED_HEADER,
    TITLE,
    Block,
    Header,
    Table,
    numbered,
)
from minbert_fast.data.text import MAX_CHARACTERS, TextFile, filled, too_long

# From the one that is least likely to be part of a text.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_NO_SEPARATOR = "\udfff"  # No decoded text holds half a character.
_OPENING_LINES = 1000


class _Parsed(NamedTuple):
    cells: list[str] | None
    lines: list[str]


class Delimited:
    notes: Sequence[str] = ()

    def __init__(
        self, file: TextFile, opening: list[str], separator: str, header_line: int
    ) -> None:
        self._file, self._separator, self.header_line = file, separator, header_line
        is_one_column = separator == _NO_SEPARATOR
        self.form = "one column" if is_one_column else f"separated by {_SEPARATORS[separator]}"
        if header_line:
            cells, lines = next(_parse(opening[header_line - 1 :], separator))
            self.names = cells or split_plainly(lines[0], separator)
            self._first_line = header_line + len(lines)
        else:
            widths = _widths(_parse(opening, separator), separator)
            self.names = numbered(max(widths) if separator == "\t" else _commonest(widths))
            self._first_line = 1
        self._opening = opening[self._first_line - 1 :]

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        source, header = self._file.lines(), Header(self.names)
        above = list(islice(source, self._first_line - 1))[: max(self.header_line - 1, 0)]
        yield Block([n for n, line in filled(above) if line.strip(",;|\t")], None, TITLE)
        splitter = Splitter(Lines(source, self._first_line), self._shape(), self._file.lines)
        try:
            for lines, columns, remark in splitter.blocks():
                if columns is None:
                    yield Block(lines, None, remark)
                    continue
                empty = [""] * len(lines)
                chosen = [columns[place] if place < len(columns) else empty for place in places]
                if not (self.header_line and header.may_be_in(columns)):
                    yield Block(lines, chosen, remark)
                    continue
                for row, line in enumerate(lines):
                    if header.is_repeated_in([column[row] for column in columns]):
                        yield Block([line], None, REPEATED_HEADER)
                    else:
                        yield Block([line], [[column[row]] for column in chosen], remark)
        except CellTooLong as error:
            raise too_long(f"{self._file.path}, line {error.line}") from None

    def _shape(self) -> Shape:
        separator = self._separator
        parsed = list(_parse(self._opening, separator))
        usual = _commonest(_widths(parsed, separator))
        least = width = usual
        if self.header_line:
            least = max(n for n, name in enumerate(["?", *self.names]) if name.strip()) or 1
            width = max(least, min(usual, len(self.names)))
        kinds = Counter(_quoting(each, separator, width) for each in parsed)
        # Quotes that no cell needs show a library only where most rows have them.
        written = kinds["needed"] + (
            kinds["needless"] if 2 * kinds["needless"] > len(parsed) else 0
        )
        return Shape(
            separator,
            width,
            least,
            may_be_ragged=separator == "\t" and not self.header_line,
            quotes_its_cells=written > 0 and written >= kinds["stray"] - 1,
            stray_quotes=kinds["stray"],
            rows=[x for x, lines in parsed if x and len(x) == usual and len(lines) == 1][:200],
        )


def tables(file: TextFile, has_header: bool) -> Iterator[Table]:
    """A title may stand above the header, so each opening line is offered as one."""
    opening = _opening(file)
    if not has_header and any(map(str.strip, opening)):
        yield Delimited(file, opening, _likeliest_separator(opening), 0)
        return
    for number, _ in islice(filled(opening), HEADER_SEARCH):
        line = opening[number - 1]
        if line.count('"') % 2:  # A name may have a line break.
            line = "".join(opening[number - 1 : number + 1])
        present = sorted(filter(line.count, _SEPARATORS), key=line.count, reverse=True)
        for separator in present or [_NO_SEPARATOR]:
            yield Delimited(file, opening, separator, number)


def _opening(file: TextFile) -> list[str]:
    lines, size = [], 0
    for line in islice(file.lines(), _OPENING_LINES):
        lines.append(line)
        if (size := size + len(line)) > 4 * MAX_CHARACTERS:
            break
    return lines


def _parse(opening: list[str], separator: str) -> Iterator[_Parsed]:
    """As the standard has it. A line that breaks it has no cells."""
    lines = Lines(opening)
    reader = strict_reader(lines, separator)
    while True:
        lines.move_on()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            lines.give_back(1)
            yield _Parsed(None, list(lines.taken))
        else:
            if cells:
                yield _Parsed(cells, list(lines.taken))


def _widths(parsed: Iterable[_Parsed], separator: str) -> list[int]:
    return [len(cells or split_plainly(lines[0], separator)) for cells, lines in parsed] or [1]


def _commonest(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], -width))


def _likeliest_separator(opening: list[str]) -> str:
    """With no header: the one that gives most rows the same fields, and breaks fewest quotes."""
    shares = {}
    for separator in _SEPARATORS:
        parsed = list(_parse(opening, separator))
        widths = _widths(parsed, separator)
        if separator == "\t":
            split = sum(width > 1 for width in widths)
        else:
            split = widths.count(usual) if (usual := _commonest(widths)) > 1 else 0
        if 2 * split > len(widths):
            broken = 0 if separator == "\t" else sum(cells is None for cells, _ in parsed)
            shares[separator] = (split - broken) / len(widths)
    if shares.get("\t", 0) > 0.9:
        return "\t"
    return max(shares, key=shares.__getitem__, default=_NO_SEPARATOR)


def _quoting(parsed: _Parsed, separator: str, width: int) -> str:
    """What a row shows of how its file treats quotes."""
    cells, lines = parsed
    text = "".join(lines)
    if '"' not in text:
        return "none"
    if cells is None:
        return "stray"
    plain_widths = [len(split_plainly(line, separator)) for line in lines if line.strip()]
    if len(lines) > 1:
        could_be_rows = width > 1 and 2 * plain_widths.count(width) > len(plain_widths)
        return "none" if could_be_rows else "needed" if len(cells) == width else "stray"
    as_written = ('"{}"'.format(cell.replace('"', '""')) for cell in cells if '"' in cell)
    if not all(cell in text for cell in as_written) or len(cells) < width == plain_widths[0]:
        return "stray"
    return "needed" if any('"' in cell or separator in cell for cell in cells) else "needless"
