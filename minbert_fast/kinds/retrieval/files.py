"""Reads queries and documents: from pairs and triplets, or from a folder in BEIR's layout."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from minbert_fast.data.columns import Columns, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.documents import Documents
from minbert_fast.data.plain_or_table import find_texts
from minbert_fast.data.rows import Rows
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.sources.table import Remark, plain_name
from minbert_fast.data.spellings import flat_list, number
from minbert_fast.errors import InputError
from minbert_fast.kinds.structured import BadRow, Row

QUERIES = ("query", "anchor", "question")
DOCUMENTS = ("positive", "pos", "document", "passage", "answer", "context")
JUDGEMENTS = Wanted(("query-id", "corpus-id"), "score", False, False)
IDS = ("_id", "id")
CORPUS = "corpus.jsonl"
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
_SAME_ID = Remark("skipped", "with the id of an earlier document")
_NO_TEXT = Remark("skipped", "without a text")


class Judged(NamedTuple):
    query: str
    grades: dict[int, float]  # By each document's place. 0 marks a given negative.


def with_negatives(columns: Columns) -> Columns:
    """Their cells may be empty, so they count as labels."""
    names = [x for x in columns.table.names if _NEGATIVES.fullmatch(plain_name(x))]
    first, *more = [name for name in names if name not in columns.texts] or [""]
    return replace(
        columns, label=columns.label or first, more_labels=columns.more_labels or (*more,)
    )


def has_judgements(columns: Columns) -> bool:
    return tuple(map(plain_name, columns.texts)) == JUDGEMENTS.texts


def reader(rows: CompleteRows) -> tuple[Documents, Callable[[Row], Judged], list[str]]:
    """The documents, which pairs add to as they are read; what reads a row; and any notes."""
    columns = rows.columns
    if not has_judgements(columns):
        documents = Documents(columns.path)
        return documents, _Pairs(documents), []
    folder = columns.path.resolve().parents[1] if isinstance(columns.path, Path) else None
    if folder is None or not all((folder / x).is_file() for x in (CORPUS, "queries.jsonl")):
        raise InputError(
            f"{columns.path} has ids, so it needs {CORPUS} and queries.jsonl in the folder above "
            "its own"
        )
    reading = Reading(encoding=columns.reading.encoding)
    documents, notes = read_documents(folder / CORPUS, reading)
    source = _NamedTexts(find_columns(folder / "queries.jsonl", _texts("text"), reading))
    queries = {name: text for _, name, text in source if text}

    def judged(row: Row) -> Judged:
        (query, document), grade = row.texts, number(row.cells[0])
        if query not in queries:
            raise BadRow("with a query that queries.jsonl lacks")
        if document not in documents.places:
            raise BadRow(f"with a document that {CORPUS} lacks")
        if grade is None:
            raise BadRow("with a score that is not a number")
        return Judged(queries[query], {documents.places[document]: max(grade, 0.0)})

    return documents, judged, notes + source.rows.notes()


def read_documents(path: Source, reading: Reading) -> tuple[Documents, list[str]]:
    """A table or plain text. A title goes before the text. Without ids, rows go by number."""
    documents = Documents(path)
    source = _NamedTexts(find_texts(path, _texts("text", *DOCUMENTS), reading))
    for line, name, text in source:
        if not text or name in documents.places:
            source.rows.note(line, _SAME_ID if text else _NO_TEXT)
        else:
            documents.add(name, text)
    if not len(documents):
        raise InputError(f"{path}: no text in it")
    return documents, source.rows.notes()


def _texts(*usual: str) -> Wanted:
    return Wanted(usual[:1], needs_label=False, usual_texts=tuple((name,) for name in usual))


class _NamedTexts:
    def __init__(self, columns: Columns) -> None:
        self._ids = columns.first_present(IDS)
        self.rows = Rows(columns, [*self._ids, "title", *columns.texts])

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        for place, (line, values) in enumerate(self.rows):
            if values:
                name, *parts = values if self._ids else [str(place), *values]
                yield line, name, " ".join(filter(None, parts))


class _Pairs:
    def __init__(self, documents: Documents) -> None:
        self._documents, self._places = documents, dict[str, int]()

    def __call__(self, row: Row) -> Judged:
        query, positive = row.texts
        if not (positives := _texts_in(positive)):
            raise BadRow("without a document")
        grades = dict.fromkeys(map(self._place, positives), 1.0)
        negatives = (self._place(text) for cell in row.cells for text in _texts_in(cell))
        return Judged(query, dict.fromkeys(negatives, 0.0) | grades)

    def _place(self, text: str) -> int:
        if text not in self._places:
            self._places[text] = len(self._documents)
            self._documents.add(str(len(self._documents)), text)
        return self._places[text]


def _texts_in(cell: str) -> list[str]:
    items = flat_list(cell)
    return [text for item in ([cell] if items is None else items) if (text := item.strip())]
