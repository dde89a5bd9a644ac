"""`Retrieval`. An example is a query. A label is its judged documents, and a prediction is the
nearest ones. Both name documents by their ids."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import (
    USUAL_TEXTS,
    Columns,
    NoHeader,
    Reading,
    Wanted,
    find_columns,
)
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.documents import Documents
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.sources.table import Remark, plain_name
from minbert_fast.errors import InputError, option
from minbert_fast.kinds import relevance
from minbert_fast.kinds.kind import Kind, Mistake, Stated
from minbert_fast.kinds.retrieval import files
from minbert_fast.kinds.retrieval.files import DOCUMENTS, JUDGEMENTS, QUERIES
from minbert_fast.kinds.structured import Row, Structured, objects, sound

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

DEPTH = 100  # Of the ranking that is scored.
_PREVIEW = 200
_NOTHING_RELEVANT = Remark("skipped", "with a query to which no document is relevant")


def preview(documents: Documents, place: int) -> str:
    text = documents[place]
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]}…"


def _graded(label: list[dict[str, Any]], hits: list[dict[str, Any]]) -> relevance.Graded:
    grades = {each["document"]: each["grade"] for each in label}
    return np.array([grades.get(x["document"], 0.0) for x in hits]), np.array([*grades.values()])


@dataclass(frozen=True)
class Retrieval(Structured):
    name, text_counts = "retrieval", (2,)
    usual_texts = (*((query, each) for query in QUERIES for each in DOCUMENTS), *USUAL_TEXTS)
    metrics = relevance.metrics(_graded, "ndcg@10", "mrr@10", "recall@100")

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        with suppress(NoHeader):
            return find_columns(path, JUDGEMENTS, reading)
        if not wanted.is_label_default:
            raise InputError(
                f"retrieval learns from pairs that match, and takes no {option('label')}; "
                "for labelled pairs, the kind is reranking"
            )
        wanted = replace(cls.with_usual_names(wanted), needs_label=False)
        found = find_columns(path, wanted, reading)
        if labels := [
            x for (x,) in cls.usual_labels if x != "category" and found.place(x) is not None
        ]:
            raise InputError(
                f"{path} has the column {labels[0]}, and retrieval takes every pair as a match; "
                "keep only the pairs that match and drop that column, or choose the kind reranking"
            )
        return files.with_negatives(found)

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        query, document = map(plain_name, rows.columns.texts)
        return files.has_judgements(rows.columns) or (query in QUERIES and document in DOCUMENTS)

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        return (kind := cls(rows.columns.texts[1])).read(rows), kind

    def wanted(self, texts: tuple[str, ...]) -> Wanted:
        return Wanted(texts)

    def read(self, rows: CompleteRows) -> Examples:
        documents, read_row, notes = files.reader(rows)
        lines: dict[str, int] = {}
        by_query: dict[str, dict[int, float]] = {}
        for line, (query, grades) in sound(rows, read_row):
            lines.setdefault(query, line)
            own = by_query.setdefault(query, {})
            own |= {place: max(grade, own.get(place, 0.0)) for place, grade in grades.items()}
        for query in [query for query, grades in by_query.items() if not any(grades.values())]:
            rows.note(lines.pop(query), _NOTHING_RELEVANT)
            del by_query[query]
        if not by_query:
            raise InputError(f"{rows.columns.path}: no query has a relevant document")
        labels = objects(self._label(documents, grades) for grades in by_query.values())
        queries: list[Text] = list(by_query)
        numbers, notes = np.array([*lines.values()]), notes + rows.notes
        return Examples(rows.columns.path, [queries], labels, numbers, notes, documents)

    def _label(self, documents: Documents, grades: dict[int, float]) -> list[dict[str, Any]]:
        """The most relevant comes first, and has the start of its text for the run's page."""
        places = sorted(grades, key=lambda place: -grades[place])
        label = [{"document": documents.names[x], "grade": grades[x]} for x in places]
        return [label[0] | {"text": preview(documents, places[0])}, *label[1:]]

    def example(self, row: Row) -> tuple[list[str], Any]:
        raise NotImplementedError("a query's rows are read together, with their documents")

    def __str__(self) -> str:
        return "a document that is relevant to the query"

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.retrieval.head import RetrievalHead

        return RetrievalHead

    def size(self, examples: Examples) -> int:
        return self.describe(examples.labels)["relevant"]

    @property
    def summary(self) -> str:
        return "a search for each query's documents"

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        grades = [each["grade"] for label in targets for each in label]
        return {"relevant": len(grades) - grades.count(0), "negatives": grades.count(0)}

    def error(self, texts: Sequence[str], label: Any, prediction: Any) -> Mistake:
        found, sought = [each["document"] for each in prediction], label[0]["document"]
        rank = found.index(sought) + 1 if sought in found else f"below {DEPTH}"
        return Mistake(texts, f"{label[0]['text']} (ranked {rank})", prediction[0]["text"])
