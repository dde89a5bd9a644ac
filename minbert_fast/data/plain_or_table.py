"""Finds the texts of a file that is either a table or plain text."""

from dataclasses import replace

from minbert_fast.data.columns import Columns, NoHeader, Reading, Wanted, find_columns
from minbert_fast.data.sources import text_file
from minbert_fast.data.sources.delimited import Delimited
from minbert_fast.data.sources.memory import InMemory, Source
from minbert_fast.data.sources.plain_text import PlainText, is_named_as_plain
from minbert_fast.data.text import filled


def find_texts(path: Source, wanted: Wanted, reading: Reading) -> Columns:
    """In plain text, a line further down that says "text" is no header."""
    wanted = replace(wanted, needs_label=False)
    if isinstance(path, InMemory):
        return find_columns(path, wanted, reading)
    may_be_plain = is_named_as_plain(path) and wanted.are_texts_defaults
    file = text_file(path, reading.encoding)
    plain = Columns(path, replace(reading, no_header=False), PlainText(file), ("text",), "")
    if may_be_plain and reading.no_header:
        return plain
    try:
        columns = find_columns(path, wanted, reading)
    except NoHeader as error:
        if may_be_plain:
            return plain
        raise NoHeader(f"{error}; or end the name in .txt if each line is a text") from None
    if not (may_be_plain and isinstance(columns.table, Delimited)):
        return columns
    first_line, _ = next(filled(file.lines()))
    return columns if columns.table.header_line == first_line else plain
