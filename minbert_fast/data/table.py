"""Streams a file of any format as records of text, each with the line that it came from."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from minbert_fast.data.text import filled_lines, reading, text_lines
from minbert_fast.errors import InputError, first_line

_OPENING_LINES = 30  # Where a header may be.
_LONGEST_HEADER = 100_000  # Below the csv module's own limit.
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_ONE_JSON_VALUE = re.compile(r'\s*(\[\s*\{\s*"|[\[{\s]+$)')  # As its first line.
_NO_SEPARATOR = "\x1f"
# By default DuckDB samples the file, guesses at comments and titles, and drops rows silently.
_OPTIONS = """sample_size=-1, comment='', skip=0, header=false, ignore_errors=true,
    hive_partitioning=false"""
_SNIFFING_MEMORY = "256MB"  # Or DuckDB would cache the whole file as it looks for quotes.
_ROWS_PER_FETCH = 256


class Record(NamedTuple):
    line: int  # In Parquet, the row's number from 1.
    cells: tuple[str | None, ...] | None  # None where it is malformed.


class Table(NamedTuple):
    form: str
    header_line: int
    names: list[str]
    records: Callable[[], Iterator[Record]]


def possible_tables(path: Path) -> Iterator[Table]:
    """The ways to read a file, whatever its suffix. A title may stand above a delimited file's
    header, so each opening line is offered as one."""
    if path.is_fifo() or path.is_char_device():
        raise InputError(f"{path} is a pipe, and is read more than once; save it to a file first")
    with reading(path), path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        with _parquet(path) as (database, link):
            names = [
                row[0]
                for row in database.execute("describe from read_parquet(?)", [link]).fetchall()
            ]
        yield Table("Parquet", 0, names, partial(_parquet_records, path))
        return
    opening = list(islice(filled_lines(path), _OPENING_LINES))
    if opening and _ONE_JSON_VALUE.match(opening[0][1]):
        raise InputError(f"{path}: it is one JSON value; save it as JSON Lines, an object a line")
    if keys := list(dict.fromkeys(key for _, line in opening for key in _object(line) or ())):
        yield Table("JSON Lines", opening[0][0], keys, partial(_json_records, path, keys))
    starts = [line[:_LONGEST_HEADER] for _, line in opening]
    for index, ((number, _), line) in enumerate(zip(opening, starts, strict=True)):
        present = sorted(filter(line.count, _SEPARATORS), key=line.count, reverse=True)
        for separator in present or [_NO_SEPARATOR]:
            names = _names(starts[index:], separator)
            form = f"separated by {_SEPARATORS[separator]}" if present else "one column"
            records = partial(_delimited_records, path, number, separator, len(names))
            yield Table(form, number, names, records)


def _names(lines: list[str], separator: str) -> list[str]:
    """Those in the first line, less empty ones at its end that no row has a field for."""
    rows = (next(csv.reader([x], delimiter=separator, skipinitialspace=True)) for x in lines)
    if not (names := next(rows))[-1]:
        widest = max(map(len, rows), default=1)
        while len(names) > widest and not names[-1]:
            names.pop()
    return names


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _json_records(path: Path, keys: list[str]) -> Iterator[Record]:
    def text(value: Any) -> str | None:
        is_text = isinstance(value, str | None)
        return value if is_text else json.dumps(value, ensure_ascii=False)

    for number, line in filled_lines(path):
        found = _object(line)
        yield Record(number, None if found is None else tuple(text(found.get(k)) for k in keys))


@contextmanager
def _database(path: Path, advice: str) -> Iterator[tuple[Any, Path]]:
    """With a plain name for the file, since DuckDB reads brackets in one as a pattern."""
    with (
        reading(path),
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(config={"threads": 1, "temp_directory": scratch}) as database,
    ):
        database.execute("set enable_progress_bar = false")  # It would print among the results.
        alias = Path(scratch, "input")
        try:
            yield database, alias
        except duckdb.Error as error:
            cause = first_line(error).replace(str(alias), path.name)
            raise InputError(f"{path} does not read as a table ({cause}); {advice}") from None


@contextmanager
def _parquet(path: Path) -> Iterator[tuple[Any, str]]:
    with _database(path, "it may be cut short") as (database, link):
        link.symlink_to(path.resolve())
        yield database, str(link)


def _parquet_records(path: Path) -> Iterator[Record]:
    with _parquet(path) as (database, link):
        rows = _fetch(database, "select columns(*)::varchar from read_parquet(?)", link)
        yield from (Record(number, row) for number, row in enumerate(rows, 1))


def _delimited_records(path: Path, header: int, separator: str, width: int) -> Iterator[Record]:
    with _database(path, "check its separators and quotes") as (database, copy):
        columns = {f"c{index}": "varchar" for index in range(width)}
        # A copy, as DuckDB refuses mixed line endings and empty columns, and a title misleads it.
        with copy.open("w", encoding="utf-8") as file:
            file.write(f"{separator.join(columns)}\n")
            file.writelines(islice(text_lines(path), header, None))
        layout = f"{_OPTIONS}, delim='{separator}', columns={columns}"
        kept, options = "quoted", f"{layout}, auto_detect=false, {_quoting(database, copy, layout)}"
        rows, rejects = _count(database, copy, kept, options)
        if separator == "\t" and rows + rejects < sum(1 for _ in filled_lines(copy)):
            # Stray quotes in two rows would join them, and all between, into one field.
            literal = f"{layout}, auto_detect=false, quote='', escape=''"
            plain_rows, plain_rejects = _count(database, copy, "plain", literal)
            if plain_rows > rows and plain_rejects <= rejects:
                kept, options = "plain", literal
        # Read again rather than stored, so that memory does not grow with the file.
        accepted = _fetch(database, f"from read_csv(?, {options})", str(copy))
        refused = _fetch(database, f"from {kept} order by line")
        yield from islice(_in_order(text_lines(copy), header - 1, accepted, refused), 1, None)


def _quoting(database: Any, file: Path, options: str) -> str:
    """The options for the file's quotes, as DuckDB finds them."""

    def sniff(more: str = "") -> list[str]:
        query = f"select Quote, Escape from sniff_csv(?, {options}{more})"
        (found,) = database.execute(query, [str(file)]).fetchall()
        # It may take apostrophes for quotes, and join the rows between two of them.
        return sniff(""", quote='"'""") if found[0] == "'" else found

    found = None
    database.execute(f"set memory_limit = '{_SNIFFING_MEMORY}'")
    with suppress(duckdb.OutOfMemoryException):  # A batch of very long texts needs more.
        found = sniff()
    database.execute("set memory_limit = '-1'")
    quote, escape = (each.replace("(empty)", "").replace("'", "''") for each in found or sniff())
    return f"quote='{quote}', escape='{escape}'"


def _count(database: Any, file: Path, name: str, options: str) -> tuple[int, int]:
    """Returns the numbers of rows and of rejects, and leaves the rejects in the table `name`."""
    options += f", store_rejects=true, rejects_table='{name}_errors', rejects_scan='{name}_scans'"
    # Naming every column makes it parse them all, as reading does.
    query = f"select count(*), count(columns(*)) from read_csv(?, {options})"
    ((rows, *_),) = database.execute(query, [str(file)]).fetchall()
    # A temporary table is seen by one cursor only.
    by_line = f"select line, first(csv_line) from {name}_errors group by line"
    return rows, database.execute(f"create table {name} as {by_line}").fetchone()[0]


def _fetch(database: Any, query: str, *parameters: str) -> Iterator[Any]:
    cursor = database.cursor().execute(query, parameters)
    while rows := cursor.fetchmany(_ROWS_PER_FETCH):
        yield from rows


def _in_order(
    lines: Iterator[str], line: int, rows: Iterator[Any], rejects: Iterator[Any]
) -> Iterator[Record]:
    """DuckDB numbers records, not lines. A quoted field may span lines, and a blank line is a
    record that gives no row, or in a table of one column an empty one."""
    row, reject = next(rows, None), next(rejects, None)
    for number, text in enumerate(lines, 1):
        line, content = line + 1, ""
        if reject and reject[0] == number:
            content, reject = reject[1].strip("\n"), next(rejects, None)
            if content.strip():
                yield Record(line, None)
        elif row and (text != "\n" or row == (None,)):
            yield Record(line, row)
            content, row = "".join(filter(None, row)), next(rows, None)
        line += sum(1 for _ in islice(lines, content.count("\n")))
    # Should the count of lines ever drift, no record is lost to it.
    yield from (Record(line, each) for each in (row, *rows) if each)
    yield from (Record(line, None) for each in (reject, *rejects) if each and each[1].strip())
