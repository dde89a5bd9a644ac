"""JSON Lines: an object on each line, or with no header an array."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from minbert_fast.data.sources.table import (
    HEADER_SEARCH,
    Block,
    Record,
    Remark,
    in_blocks,
    numbered,
)
from minbert_fast.data.text import MAX_CHARACTERS, TextFile, filled

OPENING_CHARACTERS = 2 * MAX_CHARACTERS
_ROWS_FOR_NAMES = 1000
_NO_OBJECT = Remark("skipped", "with no JSON object")


def recognises(start: str, has_header: bool) -> bool:
    """One line alone is left to the reader of one JSON value, as it may hold a whole table."""
    lines = [line for _, line in islice(filled(start.split("\n")), HEADER_SEARCH)]
    rows = sum(isinstance(_value(line), dict if has_header else dict | list) for line in lines)
    is_one_array = start.lstrip().startswith("[") and _value(lines[0]) is None
    return len(lines) > 1 and 2 * rows >= len(lines) and not is_one_array


def keys_of(rows: Iterable[Any]) -> list[str]:
    """Every key that some row has. An array's are its places from 1."""
    keys: dict[str, None] = {}
    for row in rows:
        keys |= dict.fromkeys(_as_object(row) or ())
    return list(keys)


def record_of(line: int, row: Any, keys: Sequence[str]) -> Record:
    found = _as_object(row)
    if found is None or (isinstance(row, list) and not found.keys() & keys):
        return Record(line, None, _NO_OBJECT)
    return Record(line, [found.get(key) for key in keys])


class JsonLines:
    form = "JSON Lines"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self.names = keys_of(row for _, row in islice(self._rows(), _ROWS_FOR_NAMES))

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        keys = [self.names[place] for place in places]
        return in_blocks(record_of(line, row, keys) for line, row in self._rows())

    def _rows(self) -> Iterator[tuple[int, Any]]:
        # Where files were joined, a later line may start with a byte-order mark.
        return ((n, _value(line.lstrip("\ufeff"))) for n, line in filled(self._file.lines()))


def _value(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _as_object(row: Any) -> dict[str, Any] | None:
    if isinstance(row, list):
        return dict(zip(numbered(len(row)), row, strict=True))
    return row if isinstance(row, dict) else None
