"""Streams a delimited file as records of text, each with the line that it came from."""

import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from minbert_fast.errors import InputError, first_line

# By default DuckDB samples the file, guesses at comments and titles, and drops rows silently.
_OPTIONS = """all_varchar=true, sample_size=-1, comment='', skip=0, header=false,
    store_rejects=true, hive_partitioning=false"""
_NO_SEPARATOR = ", delim='\x1f'"
# Past the limit DuckDB spills to disk, so memory does not grow with the file.
_DATABASE: dict[str, Any] = {"memory_limit": "128MB", "threads": 1}
_ROWS_PER_FETCH = 2048


class Record(NamedTuple):
    line: int
    cells: tuple[str | None, ...] | None  # None where it has too many or too few fields.


def text_lines(path: Path) -> Iterator[str]:
    """With every kind of line ending as a newline."""
    count = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                count += 1
                yield line
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = count + 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(text_lines(path))


def read_lines(path: Path) -> list[str]:
    """A plain text file's lines, without the blank ones."""
    if lines := list(filter(None, map(str.strip, text_lines(path)))):
        return lines
    raise InputError(f"{path}: no text in it")


def opening_lines(path: Path, count: int = 5) -> list[str]:
    """Where a header may be: the first few that are not blank, in lower case."""
    return list(islice(filter(None, (line.strip().lower() for line in text_lines(path))), count))


def read_records(path: Path, only_column: str | None = None) -> Iterator[Record]:
    """A header that is just `only_column` means that commas and tabs are part of the text."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(config={**_DATABASE, "temp_directory": scratch}) as database,
    ):
        # DuckDB gets a copy, as it refuses a file with mixed line endings.
        with (copy := Path(scratch, "copy")).open("w", encoding="utf-8") as file:
            file.writelines(text_lines(path))
        is_single = any(line.strip('"') == only_column for line in opening_lines(copy))
        try:
            _load(database, str(copy), _OPTIONS + _NO_SEPARATOR * is_single)
        except duckdb.Error as error:
            cause = first_line(error).replace(str(copy), path.name)
            raise InputError(
                f"{path} does not read as a table ({cause}); check its separators and quotes"
            ) from None
        rows = _fetch(database, "select * from rows")
        rejects = _fetch(database, "select * from rejects")
        yield from _in_order(text_lines(copy), rows, rejects)


def _load(database: Any, name: str, options: str) -> None:
    # It may take apostrophes for quotes, and join the rows between two of them.
    if database.execute(f"select Quote from sniff_csv(?, {options})", [name]).fetchone() == ("'",):
        options += """, quote='"'"""
    database.execute(f"create table rows as from read_csv(?, {options})", [name])
    database.execute(
        "create table rejects as select line, first(csv_line) from reject_errors "
        "group by line order by line"
    )


def _fetch(database: Any, query: str) -> Iterator[Any]:
    cursor = database.cursor().execute(query)
    while rows := cursor.fetchmany(_ROWS_PER_FETCH):
        yield from rows


def _in_order(
    lines: Iterator[str], rows: Iterator[Any], rejects: Iterator[Any]
) -> Iterator[Record]:
    """DuckDB numbers records, not lines. A quoted field may span lines, and a blank line is a
    record that gives no row, or in a table of one column an empty one."""
    line, row, reject = 0, next(rows, None), next(rejects, None)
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
