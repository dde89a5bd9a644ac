"""`Answering`. A label is the list of right spans, and a prediction is one span with a score."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import Columns, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.sources import possible_tables
from minbert_fast.data.sources.memory import Source
from minbert_fast.errors import InputError
from minbert_fast.kinds.answering import scoring
from minbert_fast.kinds.answering.files import OFFSET, Span, answers_in, squad
from minbert_fast.kinds.kind import Kind, Stated
from minbert_fast.kinds.metrics import Metric, of_each
from minbert_fast.kinds.structured import Row, Structured, about_so_many_windows

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

_LONGEST_ANSWER = 30  # Tokens, as in BERT's own code.
_FEWEST_CONTEXTS = 20  # With fewer, setting whole ones aside could take much more than its share.


def _metric(compare: Callable[[list[str], str], float]) -> Metric:
    def count(label: list[Span], answer: Span) -> tuple[float, float]:
        return compare([each["text"] for each in label], answer["text"]), 1

    return of_each(compare.__name__, count)


@dataclass(frozen=True)
class Answering(Structured):
    may_abstain: bool = False  # Whether some training questions have no answer.
    longest_answer: int = _LONGEST_ANSWER

    name, cuts_texts, text_counts = "question-answering", False, (2,)
    usual_texts = tuple(("question", name) for name in ("context", "passage", "paragraph"))
    usual_labels = (("answers",), ("answer",), ("answer_text",))
    metrics = (_metric(scoring.f1), _metric(scoring.exact_match))

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        first = next(possible_tables(path, reading.encoding, not reading.no_header), None)
        tables = [squad(first)] if first and "paragraphs" in first.names else None
        found = find_columns(path, cls.with_usual_names(wanted), reading, tables)
        offsets = found.first_present([OFFSET]) if found.label else ()
        return replace(found, more_labels=offsets, keeps_spaces=True)

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        return (rows.columns.label.lower(),) in cls.usual_labels

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        examples = cls(rows.columns.label).read(rows)
        words = [len(each[0]["text"].split()) for each in examples.labels if each]
        if not words:
            fault = f"{rows.columns.path}: no question has an answer in its context"
            raise InputError("; ".join([fault, *rows.notes]))
        longest = max(_LONGEST_ANSWER, int(1.5 * np.quantile(words, 0.99)))
        return examples, cls(rows.columns.label, len(words) < len(examples), longest)

    def example(self, row: Row) -> tuple[list[str], list[Span]]:
        return row.texts, answers_in(row)

    def __str__(self) -> str:
        return "a span of the context" + (", or none" if self.may_abstain else "")

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.answering.head import AnsweringHead

        return AnsweringHead

    def split_keys(self, examples: Examples) -> Iterable[Text] | None:
        return examples.texts[1] if len({*examples.texts[1]}) >= _FEWEST_CONTEXTS else None

    def size(self, examples: Examples) -> int:
        return about_so_many_windows(examples.texts[1])

    @property
    def fields(self) -> tuple[str, ...]:
        return "prediction", "start", "end", "score"

    def record(self, answer: Any, texts: Sequence[str]) -> dict[str, Any]:
        return {"prediction": answer["text"]} | {key: answer[key] for key in self.fields[1:]}

    @property
    def summary(self) -> str:
        return str(self)

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        return {"no answer": sum(not each for each in targets)}

    def spell(self, value: Any) -> str:
        texts = [each["text"] for each in value] if isinstance(value, list) else [value["text"]]
        return " / ".join(dict.fromkeys(texts)) or "no answer"
