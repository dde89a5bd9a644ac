"""Finds the words and the tags of a file, or its texts and their spans."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from minbert_fast.data.columns import Columns, NoHeader, Reading, Wanted, find_columns
from minbert_fast.data.plain_or_table import find_texts
from minbert_fast.data.sources import possible_tables, text_file
from minbert_fast.data.sources.conll import Conll
from minbert_fast.data.sources.delimited import Delimited
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.sources.table import Record, Remark, Table
from minbert_fast.data.sources.unfolded import Unfolded

_NOT_ANNOTATED = Remark("skipped", "that nobody has annotated")


def find(path: Source, wanted: Wanted, reading: Reading) -> Columns:
    first = next(possible_tables(path, reading.encoding, not reading.no_header), None)
    if isinstance(first, Delimited) and isinstance(path, Path):
        table = Conll(text_file(path, reading.encoding))
        if table.is_recognised:
            return find_columns(path, wanted, replace(reading, no_header=False), [table])
    if first and {"data", "annotations"} <= {*first.names}:
        return find_columns(path, wanted, reading, [_label_studio(first, wanted.needs_label)])
    try:
        return find_columns(path, wanted, reading)
    except NoHeader:
        if wanted.needs_label:
            raise
        return find_texts(path, wanted, reading)


def _label_studio(table: Table, needs_label: bool) -> Unfolded:
    """Its full export. A task's first annotation that was not cancelled counts."""

    def unfold(records: Iterator[Record]) -> Iterator[Record]:
        for line, cells, remark in records:
            if cells is None:
                yield Record(line, None, remark)
                continue
            data, annotations, *name = cells
            done = [x for x in _objects(annotations) if not x.get("was_cancelled")]
            if needs_label and not done:
                yield Record(line, None, _NOT_ANNOTATED)
                continue
            results = _objects(done[0].get("result")) if done else []
            spans = [x.get("value") for x in results if x.get("type") == "labels"]
            yield Record(line, [_text_in(data), spans, *name])

    ids = ["id"] if "id" in table.names else []
    return Unfolded(
        "Label Studio's export",
        table,
        ["data", "annotations", *ids],
        ["text", "label", *ids],
        unfold,
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _text_in(data: Any) -> str | None:
    texts = {k: x for k, x in data.items() if isinstance(x, str)} if isinstance(data, dict) else {}
    return texts.get("text", next(iter(texts.values())) if len(texts) == 1 else None)
