"""Keeps long texts out of memory. A model reads only their start."""

import tempfile
from collections.abc import Sequence

from minbert_fast.errors import InputError

_LONG = 4096  # Characters.
_BYTES_IN_MEMORY = 32 << 20


class Shelf:
    """A temporary file. It has no name, so it goes with the process, however that ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._size = 0

    def __del__(self) -> None:
        try:  # noqa: SIM105  As Python exits, imported names may be gone.
            self._file.close()
        except OSError:
            pass  # A full disk, which `put` has reported.

    def keeping_long(self, texts: list[str]) -> Sequence["Text"]:
        if max(map(len, texts)) < _LONG:
            return texts
        return [text if len(text) < _LONG else LongText(text, self) for text in texts]

    def put(self, content: bytes) -> int:
        """Returns where it starts."""
        start, self._size = self._size, self._size + len(content)
        try:
            self._file.seek(start)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep long texts in a temporary file: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from None
        return start

    def get(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class LongText:
    """Compares, hashes and measures as its text does, which `str` fetches."""

    def __init__(self, text: str, shelf: Shelf) -> None:
        content = text.encode()
        self._shelf, self._start, self._size = shelf, shelf.put(content), len(content)
        self._length, self._hash = len(text), hash(text)

    def __str__(self) -> str:
        return self._shelf.get(self._start, self._size).decode()

    def __len__(self) -> int:
        return self._length

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return hash(other) == self._hash and str(other) == str(self)


Text = str | LongText
