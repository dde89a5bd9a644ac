"""Finds named columns in a table, and streams their values."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from minbert_fast.data.table import Record, read_records
from minbert_fast.errors import InputError

_LINES_NAMED = 5
RAGGED = "with too many or too few fields"


class Row(NamedTuple):
    line: int
    values: list[str] | None  # None where it has too many or too few fields.


@dataclass
class Tally:
    """Counts rows of some kind, and keeps the first few of their lines."""

    count: int = 0
    lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if self.count <= _LINES_NAMED:
            self.lines.append(line)

    def notes(self, action: str, kind: str) -> list[str]:
        plural, more = "s" * (self.count > 1), ", ..." * (self.count > _LINES_NAMED)
        lines = f"line{plural} {', '.join(map(str, self.lines))}{more}"
        return [f"{action} {self.count} row{plural} {kind} ({lines})"] if self.count else []


def read_rows(path: Path, names: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The values of `names` and then of `optional`, in each row that is not blank."""
    records = read_records(path, only_column=names[0] if len(names) == 1 else None)
    header = _find_header(path, records, names)
    columns = [header.index(name) if name in header else None for name in (*names, *optional)]
    for line, cells in records:
        if cells is None:
            yield Row(line, None)
            continue
        texts = [(cell or "").strip() for cell in cells]
        if any(texts):
            yield Row(line, ["" if column is None else texts[column] for column in columns])


def _find_header(path: Path, records: Iterator[Record], names: Sequence[str]) -> list[str]:
    """The first row that names every column, so a title above it does no harm."""
    found = "the file is empty"
    for index, (line, cells) in enumerate(each for each in records if each.cells):
        header = [(cell or "").strip().lower() for cell in cells or ()]
        if all(name in header for name in names):
            for name in names:
                if header.count(name) > 1:
                    raise InputError(f"{path}: two columns are named {name}; rename one")
            return header
        if index == 0:
            shown = [(cell or "")[:40] for cell in (cells or ())[:8]]
            found = f"line {line} reads as {json.dumps(shown, ensure_ascii=False)}"
    wanted = f"column{'s' * (len(names) > 1)} {', '.join(names)}"
    raise InputError(f"{path}: no header names the {wanted}; {found}")
