"""`MaskedWords`. A text is its own label. A prediction has the likeliest words for each mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import Columns, Reading, Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.plain_or_table import find_texts
from minbert_fast.data.sources.memory import Source
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.kind import Kind, Mistake, Stated
from minbert_fast.kinds.metrics import Metric, Outcome, ratio_of_sums
from minbert_fast.kinds.structured import Row, Structured, about_so_many_windows

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

_MOST_LOSS = 700.0  # Above this, the perplexity would overflow.
_WORDS_SHOWN = 12


def _losses(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    sums = [(sum(mask["loss"] for mask in masks), len(masks)) for masks in predictions]
    return np.array(sums, float).reshape(-1, 2)


def _perplexity(statistics: np.ndarray) -> float:
    return float(np.exp(min(ratio_of_sums(statistics), _MOST_LOSS)))


@dataclass(frozen=True)
class MaskedWords(Structured):
    name, cuts_texts = "masked-words", False
    metrics = (Metric("perplexity", _losses, _perplexity, worst=np.inf, is_reciprocal=True),)

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        if not wanted.is_label_default:
            raise InputError(
                f"masked-words learns from texts alone, and takes no {option('label')}"
            )
        return find_texts(path, cls.with_usual_names(wanted), reading)

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        return (kind := cls("")).read(rows), kind

    def example(self, row: Row) -> tuple[list[str], None]:
        return row.texts, None

    def __str__(self) -> str:
        return "a word of the text that was hidden"

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.masked_words.head import MaskedWordsHead

        return MaskedWordsHead

    def size(self, examples: Examples) -> int:
        return about_so_many_windows(examples.texts[0])

    @property
    def fields(self) -> None:
        return None

    def record(self, answer: Any, texts: Sequence[str]) -> dict[str, Any]:
        return {"masks": answer}

    @property
    def summary(self) -> str:
        return "masked words"

    def is_wrong(self, outcome: Outcome) -> np.ndarray:
        return np.array([any(x["hidden"] != x["word"] for x in y) for y in outcome.predictions])

    def error(self, texts: Sequence[str], label: Any, prediction: Any) -> Mistake:
        wrong = [mask for mask in prediction if mask["hidden"] != mask["word"]][:_WORDS_SHOWN]
        return Mistake(texts, *(", ".join(x[key] for x in wrong) for key in ("hidden", "word")))
