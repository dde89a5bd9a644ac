"""Plain text, as a table with one text a line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from minbert_fast.data.sources.table import Block, Record, in_blocks
from minbert_fast.data.text import TextFile


def is_named_as_plain(path: object) -> bool:
    if not isinstance(path, Path):
        return False
    return Path(path.name.lower().removesuffix(".gz")).suffix in (".txt", "")


class PlainText:
    form = "one text a line"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, file: TextFile) -> None:
        self._file, self.names = file, ["text"]

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        lines = enumerate(self._file.lines(), 1)
        return in_blocks(Record(n, [line.rstrip("\r\n")]) for n, line in lines if line.strip())
