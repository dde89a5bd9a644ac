"""A reader for each format of table, and the choice among them by a file's content."""

from collections.abc import Iterator
from pathlib import Path

from minbert_fast.data.sources import delimited, json_lines, json_value
from minbert_fast.data.sources.memory import InMemory, Source
from minbert_fast.data.sources.table import Table
from minbert_fast.data.text import TextFile, reading
from minbert_fast.errors import InputError, option

_UNPACK = "unpack it, or compress it with gzip"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an .xls or an encrypted workbook; save it as .xlsx, with no password",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    b"BZh91AY": f"compressed with bzip2; {_UNPACK}",
    b"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
}


def _encoding_advice() -> str:
    return f"name its encoding with {option('encoding')}, such as cp1252 or utf-16"


def text_file(path: Path, encoding: str) -> TextFile:
    return TextFile(path, encoding, _encoding_advice())


def possible_tables(path: Source, encoding: str, has_header: bool) -> Iterator[Table]:
    """The ways to read a file, whatever its suffix, from the likeliest."""
    if isinstance(path, InMemory):
        return iter([path])
    if path.is_fifo() or path.is_char_device():
        raise InputError(f"{path} is a pipe, and is read more than once; save it to a file first")
    with reading(path), path.open("rb") as file:
        start = file.read(8)
    for signature, cause in _UNREADABLE.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {cause}")
    # These two import a library each.
    if start.startswith(b"PAR1"):
        from minbert_fast.data.sources.parquet import Parquet

        return iter([Parquet(path)])
    if start.startswith(b"PK\x03\x04"):
        from minbert_fast.data.sources import workbook

        return workbook.tables(path, has_header)
    return _text_tables(text_file(path, encoding), has_header)


def _text_tables(file: TextFile, has_header: bool) -> Iterator[Table]:
    start = file.read(json_lines.OPENING_CHARACTERS)
    if "\0" in start.lstrip()[:4]:
        raise InputError(f"{file.path}: not {file.encoding} text; {_encoding_advice()}")
    if json_lines.recognises(start, has_header):
        return iter([json_lines.JsonLines(file)])
    if json_value.recognises(start):
        return json_value.tables(file)
    return delimited.tables(file, has_header)
