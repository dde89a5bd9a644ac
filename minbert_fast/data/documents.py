"""The documents of a search. Their texts lie in a temporary file, so a million fit."""

import hashlib
from array import array
from collections.abc import Iterator

from minbert_fast.data.long_texts import Shelf
from minbert_fast.errors import InputError

MAX_DOCUMENTS = 10_000_000  # Their names stay in memory.


def text_key(text: str) -> int:
    """Equal for equal texts, in any process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


class Documents:
    def __init__(self, source: object) -> None:
        self.source = source
        self.names: list[str] = []
        self.keys = array("q")  # Each one's `text_key`.
        self.places: dict[str, int] = {}
        self._shelf, self._ends = Shelf(), array("q", [0])

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: int) -> str:
        start, end = self._ends[place : place + 2]
        return self._shelf.get(start, end - start).decode()

    def add(self, name: str, text: str) -> None:
        if len(self) == MAX_DOCUMENTS:
            raise InputError(f"{self.source} has more than {MAX_DOCUMENTS:,} documents, the limit")
        content = text.encode()
        self._ends.append(self._shelf.put(content) + len(content))
        self.keys.append(text_key(text))
        self.places[name] = len(self.names)
        self.names.append(name)

    def is_like(self, other: "Documents | None") -> bool:
        return other is not None and (self.keys, self.names) == (other.keys, other.names)

    def blocks(self, size: int) -> Iterator[list[str]]:
        for start in range(0, len(self), size):
            yield [self[place] for place in range(start, min(start + size, len(self)))]
