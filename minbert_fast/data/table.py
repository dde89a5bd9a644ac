"""Reads a delimited file as rows of text, and finds the line that each came from."""

import glob
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import duckdb

from minbert_fast.errors import InputError, first_line

# By default DuckDB samples the file, guesses at comments and titles, and drops rows silently.
_OPTIONS = """all_varchar=true, sample_size=-1, comment='', skip=0, header=false,
    store_rejects=true, hive_partitioning=false"""
_REJECTS = "select distinct line, csv_line, error_type from reject_errors order by line"


@dataclass
class Table:
    path: Path
    rows: list[tuple[str | None, ...]]
    rejects: dict[int, str]  # Records with too many or too few fields, by DuckDB's count.

    def line(self, row: int) -> int:
        return self._lines[0][row]

    def rejected_lines(self) -> list[int]:
        return self._lines[1] if self.rejects else []

    @cached_property
    def _lines(self) -> tuple[list[int], list[int]]:
        """DuckDB passes over blank lines, and a quoted field may span several."""
        physical = self.path.read_bytes().splitlines()
        rows, row_lines, rejected_lines = iter(self.rows), list[int](), list[int]()
        line = record = 0
        while line < len(physical):
            record += 1
            text = ""
            if record in self.rejects:
                rejected_lines.append(line + 1)
                text = self.rejects[record].strip("\r\n")
            elif physical[line]:
                row_lines.append(line + 1)
                text = "".join(filter(None, next(rows, ())))
            line += 1 + text.count("\n")
        return row_lines + [line] * (len(self.rows) - len(row_lines)), rejected_lines


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file")


def read_table(path: Path) -> Table:
    require_file(path)
    try:
        with duckdb.connect() as database:
            name, options = [glob.escape(str(path.absolute()))], _OPTIONS
            # DuckDB may take apostrophes for quotes, and join the rows between two of them.
            quote = database.execute(f"select Quote from sniff_csv(?, {options})", name).fetchone()
            if quote == ("'",):
                options += """, quote='"'"""
            rows = database.execute(f"select * from read_csv(?, {options})", name).fetchall()
            rejects = database.execute(_REJECTS).fetchall()
    except duckdb.Error as error:
        raise InputError(
            f"{path} does not read as a table ({first_line(error)}); "
            "check that it is UTF-8, with one kind of line ending and of separator"
        ) from None
    for line, _, kind in rejects:
        if kind == "INVALID ENCODING":
            raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8")
    return Table(path, rows, {line: text for line, text, _ in rejects})


def read_lines(path: Path) -> list[str]:
    """A plain text file's lines, without the blank ones."""
    require_file(path)
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8") from None
    if not lines:
        raise InputError(f"{path}: no text in it")
    return lines
