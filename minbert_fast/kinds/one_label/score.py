"""A score from `low` to `high`, which a model learns on a scale of 0 to 5."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from minbert_fast.data.examples import spread
from minbert_fast.data.spellings import quoted, score
from minbert_fast.kinds.metrics import PEARSON, Metric
from minbert_fast.kinds.one_label.labels import TOP_SCORE, Labels
from minbert_fast.kinds.one_label.metrics import SPEARMAN, rmse

THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
COMMA_IS_UNCLEAR = "whose comma could mark decimals or thousands; write it without one"


@dataclass(frozen=True)
class Score(Labels):
    low: float = 0.0
    high: float = TOP_SCORE
    is_bounded: bool = True

    name = "score"
    tolerance = 1.0  # A fifth of the range.

    @property
    def default_loss(self) -> str:
        return "squared-error"

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return PEARSON, SPEARMAN, rmse(self.unit, self.high - self.low)

    def constant_answers(self, targets: np.ndarray) -> list[Any]:
        return [targets.mean()]

    def parse(self, text: str) -> float | None:
        value = score(text)
        if value is None or self._may_group_thousands(text):
            return None
        is_outside = self.is_bounded and not self.low <= value <= self.high
        return None if is_outside else (value - self.low) / self.unit

    def __str__(self) -> str:
        return f"a number from {self.low:g} to {self.high:g}" if self.is_bounded else "a number"

    def why_not(self, text: str) -> str:
        if self._may_group_thousands(text):
            return f"{quoted(text)}, {COMMA_IS_UNCLEAR}"
        return super().why_not(text)

    def decode(self, targets: np.ndarray) -> np.ndarray:
        return self.low + self.unit * targets

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        return (np.array(values) - self.low) / self.unit

    @property
    def summary(self) -> str:
        return "a score"

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        return {"scores": spread(self.decode(targets))}

    def spell(self, value: Any) -> str:
        return f"{value:.4g}"

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        own = stored["labels"]
        return cls(own["column"], own["low"], own["high"], own["is_bounded"])

    def _may_group_thousands(self, text: str) -> bool:
        # A score may pass the training data's extremes, but hardly tenfold.
        is_small = max(-self.low, self.high) < (1000 if self.is_bounded else 100)
        return not is_small and bool(THOUSANDS_COMMA.fullmatch(text))
