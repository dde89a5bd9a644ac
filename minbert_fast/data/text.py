"""Reads a text file, which may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from minbert_fast.errors import InputError

# In a line or a field. A model reads a few thousand.
MAX_CHARACTERS = 500_000
_LINES_PER_BLOCK = 64
_GZIP = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"


def too_long(place: str) -> InputError:
    return InputError(f"{place}: more than {MAX_CHARACTERS:,} characters, which is the limit")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise InputError(f"{name} is no text encoding; try utf-8, cp1252 or utf-16") from None
    return name


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "UTF-8"
    advice: str = "save the file as UTF-8"  # For when it is not in that encoding.

    def lines(self) -> Iterator[str]:
        """Each with its own line ending."""
        return chain.from_iterable(self._blocks_of_lines())

    def _blocks_of_lines(self) -> Iterator[list[str]]:
        count, block = 0, list[str]()
        try:
            with self._open() as file:
                source = iter(partial(file.readline, MAX_CHARACTERS + len("\r\n")), "")
                while True:
                    block.extend(islice(source, _LINES_PER_BLOCK))  # It keeps those before a fault.
                    if not block:
                        return
                    if max(map(len, block)) > MAX_CHARACTERS:
                        self._refuse_long_line(block, count + 1)
                    if not count:
                        block[0] = block[0].removeprefix(_BYTE_ORDER_MARK)
                    yield block
                    count, block = count + len(block), []
        except UnicodeError as error:
            raise self._undecodable(error, count + len(block)) from None

    def _refuse_long_line(self, lines: list[str], first: int) -> None:
        for number, line in enumerate(lines, first):
            if len(line.rstrip("\r\n")) > MAX_CHARACTERS:
                raise too_long(f"{self.path}, line {number}")

    def read(self, characters: int = -1) -> str:
        try:
            with self._open() as file:
                return file.read(characters).removeprefix(_BYTE_ORDER_MARK)
        except UnicodeError as error:
            for _ in self.lines():  # It fails too, and knows the line.
                pass
            raise self._undecodable(error, 0) from None

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        with reading(self.path), self.path.open("rb") as raw:
            is_gzip = raw.peek(len(_GZIP)).startswith(_GZIP)
            content = gzip.GzipFile(fileobj=raw) if is_gzip else raw
            with io.TextIOWrapper(content, check_encoding(self.encoding), newline="") as file:
                yield file

    def _undecodable(self, error: UnicodeError, lines_read: int) -> InputError:
        line = lines_read + 1
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        return InputError(f"{self.path}, line {line}: not {self.encoding} text; {self.advice}")


def filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, stripped, with their numbers."""
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def read_text(path: Path) -> str:
    return "".join(TextFile(path).lines())


def read_lines(path: Path) -> list[str]:
    if lines := [line for _, line in filled(TextFile(path).lines())]:
        return lines
    raise InputError(f"{path}: no text in it")
