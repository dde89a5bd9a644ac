"""A table that a program holds: a DataFrame, a Dataset, a list of dicts or a dict of columns.

Each is known by what it offers, so that neither pandas nor datasets is imported.
"""

from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.data.sources.table import BLOCK_ROWS, Block
from minbert_fast.errors import InputError

_EXPECTED = "expected a DataFrame, a Dataset, a list of dicts, a dict of columns or a path"


class InMemory:
    """Messages name it by `title`, and its rows by their places from 0, as `iloc` does."""

    form = "a table in memory"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, title: str, data: Any) -> None:
        self._title, self._data = title, data
        if _is_frame(data):
            self._keys, self._count = list(data.columns), len(data)
        elif _is_dataset(data):
            self._data = data.with_format(None)
            self._keys, self._count = data.column_names, len(data)
        elif isinstance(data, Mapping):
            self._keys, self._count = list(data), self._common_length(data)
        elif isinstance(data, list | tuple):
            self._keys, self._count = self._all_keys(data), len(data)
        else:
            raise InputError(f"{title} is of the type {type(data).__name__}; {_EXPECTED}")
        if not (self._count and self._keys):
            raise InputError(f"{title} is empty")
        self.names = list(map(str, self._keys))

    def __str__(self) -> str:
        return self._title

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        columns = [self._column(place) for place in places]
        for start in range(0, self._count, BLOCK_ROWS):
            rows = range(start, min(start + BLOCK_ROWS, self._count))
            yield Block(rows, [column[start : rows.stop] for column in columns])

    def type_of(self, place: int) -> type | None:
        """Of a column's cells, if all that have a value have the same."""
        types = {type(cell) for cell in self._column(place) if cell is not None and cell == cell}
        return types.pop() if len(types) == 1 else None

    def class_names(self, place: int) -> list[str]:
        """What the numbers in a Dataset's column of lists stand for, if it says."""
        features = self._data.features if _is_dataset(self._data) else {}
        inner = getattr(features.get(self._keys[place]), "feature", None)
        return list(getattr(inner, "names", ()))

    def _column(self, place: int) -> list[Any]:
        data, key = self._data, self._keys[place]
        if _is_frame(data):
            column = data.iloc[:, place]
            cells = column.astype(object).where(column.notna(), None).tolist()
        elif _is_dataset(data):
            cells = data.select_columns([key])[:][key]
            if hasattr(data.features[key], "int2str"):  # A ClassLabel, whose -1 means no label.
                cells = [None if cell == -1 else cell for cell in cells]
        else:
            cells = list(data[key]) if isinstance(data, Mapping) else [row.get(key) for row in data]
        if {*map(type, cells)} <= {str, int, float, bool, type(None)}:
            return cells
        return [self._plain(cell, row, key) for row, cell in enumerate(cells)]

    def _plain(self, cell: Any, row: int, column: str) -> Any:
        if isinstance(cell, bytes):
            raise InputError(f"{place_of(self, row)}: {column} holds bytes; decode them to text")
        return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell

    def _common_length(self, columns: Mapping[Any, Any]) -> int:
        if splits := [
            name for name, each in columns.items() if _is_dataset(each) or _is_frame(each)
        ]:
            raise InputError(
                f"{self} holds the tables {', '.join(map(str, splits))}; give one, such as "
                f"{self}[{splits[0]!r}]"
            )
        for name, each in columns.items():
            if isinstance(each, str | Mapping) or not isinstance(each, Sized):
                raise InputError(f"{self}[{name!r}] is not a list of cells; {_EXPECTED}")
        lengths = {name: len(each) for name, each in columns.items()}
        if len({*lengths.values()}) > 1:
            each_length = ", ".join(f"{name} has {count}" for name, count in lengths.items())
            raise InputError(f"{self}: the columns differ in length: {each_length}")
        return max(lengths.values(), default=0)

    def _all_keys(self, rows: Sequence[Any]) -> list[Any]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{place_of(self, index)} is {row!r:.60}; expected a dict")
        return list(dict.fromkeys(key for row in rows for key in row))


Source = Path | InMemory


def unit_of(source: object) -> str:
    return "row" if isinstance(source, InMemory) else "line"


def place_of(source: object, number: int) -> str:
    return f"{source}, {unit_of(source)} {number}"


def _is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "itertuples")


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "num_rows") and isinstance(data, Sized)
