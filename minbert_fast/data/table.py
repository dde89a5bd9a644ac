"""Reads a delimited file as rows of text, and finds the line that each came from."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import duckdb

from minbert_fast.errors import InputError, first_line

# By default DuckDB samples the file, guesses at comments and titles, and drops rows silently.
_OPTIONS = """all_varchar=true, sample_size=-1, comment='', skip=0, header=false,
    store_rejects=true, hive_partitioning=false"""
_REJECTS = "select distinct line, csv_line from reject_errors"


@dataclass
class Table:
    path: Path
    text: str
    rows: list[tuple[str | None, ...]]
    rejects: dict[int, str]  # Records with too many or too few fields, by DuckDB's count.

    def line(self, row: int) -> int:
        return self._lines[0][row]

    def rejected_lines(self) -> list[int]:
        return self._lines[1] if self.rejects else []

    @cached_property
    def _lines(self) -> tuple[list[int], list[int]]:
        """DuckDB passes over blank lines, and a quoted field may span several."""
        physical = self.text.split("\n")
        rows, row_lines, rejected_lines = iter(self.rows), list[int](), list[int]()
        line = record = 0
        while line < len(physical):
            record += 1
            text = ""
            if record in self.rejects:
                text = self.rejects[record].strip("\n")
                if text.strip():
                    rejected_lines.append(line + 1)
            elif physical[line]:
                row_lines.append(line + 1)
                text = "".join(filter(None, next(rows, ())))
            line += 1 + text.count("\n")
        return row_lines + [line] * (len(self.rows) - len(row_lines)), rejected_lines


def read_text(path: Path) -> str:
    """With every kind of line ending as a newline."""
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def read_table(path: Path) -> Table:
    text, options = read_text(path), _OPTIONS
    # DuckDB gets a copy, as it refuses a file with mixed line endings.
    with tempfile.NamedTemporaryFile() as copy, duckdb.connect() as database:
        Path(copy.name).write_bytes(text.encode())
        name = [copy.name]
        try:
            # It may take apostrophes for quotes, and join the rows between two of them.
            quote = database.execute(f"select Quote from sniff_csv(?, {options})", name).fetchone()
            if quote == ("'",):
                options += """, quote='"'"""
            rows = database.execute(f"select * from read_csv(?, {options})", name).fetchall()
            return Table(path, text, rows, dict(database.execute(_REJECTS).fetchall()))
        except duckdb.Error as error:
            cause = first_line(error).replace(copy.name, path.name)
            raise InputError(
                f"{path} does not read as a table ({cause}); check its separators and quotes"
            ) from None


def read_lines(path: Path) -> list[str]:
    """A plain text file's lines, without the blank ones."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{path}: no text in it")
    return lines
