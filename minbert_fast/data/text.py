"""Reads a text file's lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minbert_fast.errors import InputError

# In a line or a field. A model reads a few thousand.
MAX_CHARACTERS = 500_000


def too_long(place: str) -> InputError:
    return InputError(f"{place}: more than {MAX_CHARACTERS:,} characters, which is the limit")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def text_lines(path: Path) -> Iterator[str]:
    """With every kind of line ending as a newline."""
    count = 0
    try:
        with reading(path), path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                count += 1
                if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                    raise too_long(f"{path}, line {count}")
                yield line
    except UnicodeDecodeError as error:
        number = count + 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(text_lines(path))


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    return ((n, line.rstrip("\n")) for n, line in enumerate(text_lines(path), 1) if line.strip())


def read_lines(path: Path) -> list[str]:
    if lines := [line.strip() for _, line in filled_lines(path)]:
        return lines
    raise InputError(f"{path}: no text in it")
