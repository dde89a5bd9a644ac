"""`Reranking`. An example is a query with all of its passages, which are one text, in JSON. A label
is their grades, and a prediction is their scores."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import USUAL_LABELS, USUAL_TEXTS
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples, spread
from minbert_fast.data.long_texts import Text
from minbert_fast.data.spellings import class_key, number
from minbert_fast.errors import InputError
from minbert_fast.kinds import relevance
from minbert_fast.kinds.kind import Kind, Mistake, Stated
from minbert_fast.kinds.structured import BadRow, Row, Structured, first_rows

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

_QUERIES = ("query", "question", "qtext")
_PASSAGES = ("passage", "document", "doc", "atext", "answer", "text")
_WORDS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}


def passages_in(text: Text) -> list[str]:
    return json.loads(str(text))


def _as_text(passages: list[str]) -> str:
    return json.dumps(passages, ensure_ascii=False)


def _order(grades: list[float], scores: list[float]) -> np.ndarray:
    """Files often list the relevant passages first, so a tie must not go by the file's order."""
    return np.lexsort([np.array(grades), -np.array(scores)])


def _graded(grades: list[float], scores: list[float]) -> relevance.Graded:
    return np.array(grades)[_order(grades, scores)], np.array(grades)


@dataclass(frozen=True)
class Reranking(Structured):
    name, text_counts = "reranking", (2,)
    usual_texts = (*((query, each) for query in _QUERIES for each in _PASSAGES), *USUAL_TEXTS)
    usual_labels = (*USUAL_LABELS, ("relevance",), ("relevant",), ("is_selected",))
    metrics = relevance.metrics(_graded, "map", "mrr@10", "ndcg@10")

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        query, passage = map(str.lower, rows.columns.texts)
        queries = [texts[0] for texts, _ in first_rows(rows)]
        return query in _QUERIES and passage in _PASSAGES and len({*queries}) < len(queries)

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        examples = (kind := cls(rows.columns.label)).read(rows)
        if all(min(grades) == max(grades) for grades in examples.labels):
            raise InputError(
                f"{rows.columns.path}: no query has passages that differ in {kind.column}, so "
                "there is no order to learn; the query is the first text column"
            )
        return examples, kind

    def example(self, row: Row) -> tuple[list[str], float]:
        grade = _WORDS.get(str(class_key(row.cells[0])), number(row.cells[0]))
        if grade is None or grade < 0:
            raise BadRow("with a label that is not a number from 0 up")
        return row.texts, grade

    def stream(self, rows: CompleteRows) -> Iterator[tuple[int, list[str], Any]]:
        """A query's rows may lie anywhere in the file."""
        by_query = defaultdict(list)
        for line, (query, passage), grade in super().stream(rows):
            by_query[query].append((line, passage, grade))
        for query, found in by_query.items():
            lines, passages, grades = zip(*found, strict=True)
            yield lines[0], [query, _as_text(list(passages))], list(grades)

    def unlabelled(self, cells: list[str]) -> list[str]:
        return [cells[0], _as_text(cells[1:])]

    def as_in_file(self, examples: Examples) -> Examples:
        sizes = list(map(len, examples.labels))
        rows = examples.take(np.repeat(np.arange(len(examples)), sizes))
        passages: list[Text] = [x for text in examples.texts[1] for x in passages_in(text)]
        return replace(rows, texts=[rows.texts[0], passages])

    def __str__(self) -> str:
        return "a passage's relevance, from 0 up"

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.reranking.head import RerankingHead

        return RerankingHead

    def split_keys(self, examples: Examples) -> Iterable[Text]:
        return examples.texts[0]

    def size(self, examples: Examples) -> int:
        return sum(map(len, examples.labels))

    def answers(self, predictions: np.ndarray) -> np.ndarray:
        return np.array([score for scores in predictions for score in scores], np.float32)

    @property
    def summary(self) -> str:
        return "the order of each query's passages"

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        return {
            "queries": len(targets),
            "passages": spread(np.array(list(map(len, targets)))),
            "relevant": sum(grade > 0 for grades in targets for grade in grades),
        }

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        return [f"{task}'s examples are queries, with {sum(map(len, targets)):,} train passages"]

    def error(self, texts: Sequence[str], label: Any, prediction: Any) -> Mistake:
        passages, order = passages_in(texts[1]), _order(label, prediction)
        rank = int(np.argmax(np.array(label)[order]))
        return Mistake(
            texts[:1], f"{passages[order[rank]]} (ranked {rank + 1})", passages[order[0]]
        )
