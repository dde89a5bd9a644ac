"""A file that is one JSON value: an array of rows, or any of pandas' orientations."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from minbert_fast.data.sources.json_lines import JsonLines, keys_of, record_of
from minbert_fast.data.sources.table import Block, Table, in_blocks
from minbert_fast.data.text import TextFile
from minbert_fast.errors import InputError

_START = re.compile(r'\s*(\[\s*[\[{"]|\{\s*"|\[\s*\]\s*\Z|\{\s*\}\s*\Z)')


def recognises(start: str) -> bool:
    return bool(_START.match(start))


class JsonRows:
    form = "JSON"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, rows: list[Any]) -> None:
        self._rows, self.names = rows, keys_of(rows)

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        keys = [self.names[place] for place in places]
        return in_blocks(record_of(number, row, keys) for number, row in enumerate(self._rows, 1))


def tables(file: TextFile) -> Iterator[Table]:
    try:
        value = json.loads(file.read())
    except (ValueError, RecursionError) as error:
        # JSON Lines look like this where the first is long, or where most are damaged.
        if str(error).startswith("Extra data") and (lines := JsonLines(file)).names:
            yield lines
            return
        raise InputError(f"{file.path} is not valid JSON: {error}") from None
    if isinstance(value, list):
        are_texts = all(isinstance(row, str | None) for row in value)
        yield JsonRows([{"text": row} for row in value] if are_texts else value)
    else:
        yield from _in_an_object(file, value)


def _in_an_object(file: TextFile, value: dict[str, Any]) -> Iterator[Table]:
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and _are_all(value.get("data"), list):
        names = [str(name) for name in value["columns"]]
        yield JsonRows([_named(names, row) for row in value["data"]])
        return
    # As in {"data": [...]}, or {"train": [...], "test": [...]}.
    arrays = [key for key, part in value.items() if _are_all(part, dict)]
    if len(arrays) > 1:
        raise InputError(f"{file.path} holds the tables {', '.join(arrays)}; save each by itself")
    if arrays:
        yield JsonRows(value[arrays[0]])
    if _are_all(parts, list):
        if len({len(part) for part in parts}) > 1:
            lengths = ", ".join(f"{key} has {len(part):,}" for key, part in value.items())
            raise InputError(f"{file.path}: its columns differ in length: {lengths}")
        yield JsonRows([_named(list(value), row) for row in zip(*parts, strict=True)])
    elif _are_all(parts, dict):
        by_column = [
            {name: column.get(index) for name, column in value.items()} for index in keys_of(parts)
        ]
        yield JsonRows(by_column)
        yield JsonRows(parts)
    elif any(isinstance(part, str) for part in parts):  # JSON Lines, with one line.
        yield JsonRows([value])
    elif not arrays:
        raise InputError(f"{file.path} holds no table; save it as an array of objects")


def _are_all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(x, kind) for x in values)


def _named(names: list[str], row: Sequence[Any]) -> dict[str, Any] | None:
    return dict(zip(names, row, strict=True)) if len(row) == len(names) else None
