"""Parquet, through DuckDB."""

import glob
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import duckdb

from minbert_fast.data.sources.table import BLOCK_ROWS, Block, Record, in_blocks
from minbert_fast.errors import InputError, first_line

_FILE = "read_parquet(?, hive_partitioning=false)"


class Parquet:
    form = "Parquet"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self._path = path
        described = list(self._query(f"describe from {_FILE}"))
        self.names: list[str] = [column[0] for column in described]
        self._types: list[str] = [column[1] for column in described]

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        columns = ", ".join(f"#{place + 1}{_cast(self._types[place])}" for place in places)
        return in_blocks(map(Record, count(1), self._query(f"select {columns} from {_FILE}")))

    def _query(self, query: str) -> Iterator[tuple[Any, ...]]:
        pattern = glob.escape(str(self._path.resolve()))
        try:
            with duckdb.connect(config={"threads": 1, "temp_directory": ""}) as database:
                database.execute("set enable_progress_bar = false")  # It would print to stdout.
                database.execute(query, [pattern])
                while rows := database.fetchmany(BLOCK_ROWS):
                    yield from rows
        except duckdb.Error as error:
            raise InputError(
                f"{self._path} does not read as Parquet ({first_line(error)}); it may be cut short"
            ) from None


def _cast(kind: str) -> str:
    """To one of JSON's types."""
    if kind == "FLOAT":
        return "::varchar::double"  # So that 0.1 is not 0.10000000149.
    is_plain = kind in ("VARCHAR", "BOOLEAN", "DOUBLE") or kind.endswith(("INT", "INTEGER"))
    is_nested = kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))
    return "" if is_plain or is_nested else "::varchar"
