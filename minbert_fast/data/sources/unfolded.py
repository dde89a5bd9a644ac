"""A table whose rows are made from another's, as from the nested JSON of SQuAD."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from minbert_fast.data.sources.table import Block, Record, Table, in_blocks

# From each row's line and cells to the new rows. Their cells are in the order of the new names.
Unfolding = Callable[[Iterator[Record]], Iterable[Record]]


class Unfolded:
    header_line = 0

    def __init__(
        self, form: str, table: Table, read: Sequence[str], names: list[str], unfold: Unfolding
    ) -> None:
        self.form, self.names, self.notes = form, names, table.notes
        self._table, self._read, self._unfold = table, read, unfold

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        records = self._unfold(self._records())
        return in_blocks(
            x._replace(cells=x.cells and [x.cells[i] for i in places]) for x in records
        )

    def _records(self) -> Iterator[Record]:
        places = list(map(self._table.names.index, self._read))
        for lines, columns, remark in self._table.blocks(places):
            rows: Iterable[Any] = zip(*columns, strict=True) if columns else [None] * len(lines)
            yield from (Record(line, row, remark) for line, row in zip(lines, rows, strict=True))
