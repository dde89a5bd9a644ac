"""Turns a table into a task's labelled examples. No row is left out without a note."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from minbert_fast.data.table import Table, read_table
from minbert_fast.errors import InputError

_LINES_NAMED = 5


@dataclass(frozen=True)
class Labels:
    """The classes 0 to `top`, or scores from 0 to `top`."""

    column: str
    top: int
    are_classes: bool

    @property
    def classes(self) -> int:
        return self.top + 1 if self.are_classes else 0

    def parse(self, text: str) -> float | None:
        try:
            # No label reaches a thousand, so a comma can only be a decimal one.
            value = float(text.replace(",", "."))
        except ValueError:
            return None
        valid = 0 <= value <= self.top and not (self.are_classes and value != math.floor(value))
        return value if valid else None

    def __str__(self) -> str:
        return f"a {'whole ' * self.are_classes}number from 0 to {self.top}"


@dataclass
class Examples:
    texts: list[list[str]]  # One list for each text column.
    labels: np.ndarray
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> "Examples":
        return Examples([column[:count] for column in self.texts], self.labels[:count], self.notes)


def read_examples(path: Path, text_columns: tuple[str, ...], labels: Labels) -> Examples:
    table = read_table(path)
    header, columns = _find_header(table, (*text_columns, labels.column))
    texts, values, incomplete = [], [], []
    for index in range(header + 1, len(table.rows)):
        row = table.rows[index]
        *row_texts, label = ((row[column] or "").strip() for column in columns)
        if not label or not all(row_texts):
            if any(cell and cell.strip() for cell in row):
                incomplete.append(table.line(index))
            continue
        if (value := labels.parse(label)) is None:
            shown = json.dumps(label[:40], ensure_ascii=False)
            raise InputError(
                f"{path}, line {table.line(index)}: {labels.column} is {shown}; expected {labels}."
            )
        texts.append(row_texts)
        values.append(value)
    if not values:
        raise InputError(f"{path}: no row has both its text and a {labels.column}")
    ragged = [line for line in table.rejected_lines() if line > table.line(header)]
    notes = [
        f"{path}: skipped {len(lines)} row{'s' * (len(lines) > 1)} {reason} ({_name_lines(lines)})"
        for lines, reason in (
            (incomplete, "without a label or a text"),
            (ragged, "with too many or too few fields"),
        )
        if lines
    ]
    by_column = [list(column) for column in zip(*texts, strict=True)]
    return Examples(by_column, np.array(values), notes)


def _find_header(table: Table, names: tuple[str, ...]) -> tuple[int, list[int]]:
    """The first row that names every column, so a title above it does no harm."""
    for index, row in enumerate(table.rows):
        cells = [(cell or "").strip().lower() for cell in row]
        if all(name in cells for name in names):
            for name in names:
                if cells.count(name) > 1:
                    raise InputError(f"{table.path}: two columns are named {name}; rename one")
            return index, [cells.index(name) for name in names]
    wanted = f"{table.path}: no header names the columns {', '.join(names)}"
    if not table.rows:
        raise InputError(f"{wanted}; the file is empty")
    first = json.dumps([(cell or "")[:40] for cell in table.rows[0][:8]], ensure_ascii=False)
    raise InputError(f"{wanted}; line {table.line(0)} reads as {first}")


def _name_lines(lines: list[int]) -> str:
    named = ", ".join(map(str, lines[:_LINES_NAMED]))
    return f"line{'s' * (len(lines) > 1)} {named}{', ...' * (len(lines) > _LINES_NAMED)}"
