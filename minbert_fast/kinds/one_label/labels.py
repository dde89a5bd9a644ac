"""What classes and scores have in common: a label is one number to a model."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.kinds.kind import Kind, Predictions, Stated
from minbert_fast.kinds.metrics import Outcome

if TYPE_CHECKING:
    from minbert_fast.kinds.charts import Plot
    from minbert_fast.kinds.head import HeadSpec

# Every score is learnt on STS's scale, so that one learning rate suits prices and fractions alike.
TOP_SCORE = 5
_STORED = ("column", "names", "has_order", "low", "high", "is_bounded")


class Labels(Kind):
    """Users' losses read these attributes, so classes and scores both have all of them."""

    names: tuple[str, ...] = ()
    has_order: bool = True  # False where the names are only sorted.
    low: float = 0.0
    high: float = TOP_SCORE
    is_bounded: bool = True  # False where `low` and `high` are only the training data's extremes.
    positive: int = 1

    tolerance: ClassVar[float]  # A prediction that is further from its target is an error.

    @property
    def are_classes(self) -> bool:
        return bool(self.names)

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def top(self) -> int:
        """A model's targets run from 0 to this."""
        return TOP_SCORE

    @property
    def unit(self) -> float:
        """The score that 1 in a model's output stands for."""
        return (self.high - self.low) / TOP_SCORE

    @property
    def values(self) -> np.ndarray:
        """The classes, as users get them."""
        return np.empty(0, np.int64)

    @property
    def default_loss(self) -> str:
        raise NotImplementedError

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        from minbert_fast.kinds.one_label.reading import learn

        return learn(rows, getattr(cls, "name", None), stated)

    def read(self, rows: CompleteRows) -> Examples:
        from minbert_fast.kinds.one_label.reading import read_examples

        return read_examples(rows, self)[0]

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.one_label.head import PooledHead

        return PooledHead

    def tally(self, targets: np.ndarray) -> dict[str, list[float]]:
        values, counts = np.unique(targets, return_counts=True)
        return {"values": values.tolist(), "counts": counts.tolist()}

    def plots(self, dev: Predictions, tally: Any, colour: str) -> "list[Plot]":
        from minbert_fast.kinds.one_label.plots import draw

        return draw(self, dev, tally, colour)

    def is_wrong(self, outcome: Outcome) -> np.ndarray:
        return np.abs(outcome.predictions - outcome.labels) > self.tolerance

    def worst_errors(self, outcome: Outcome, count: int) -> np.ndarray:
        """Rows, furthest from their label first. Among equals, the most confident comes first."""
        keys = [-outcome.losses]
        if self.has_order:
            keys.append(-np.abs(outcome.predictions - outcome.labels))
        order = np.lexsort(keys)
        return order[self.is_wrong(outcome)[order]][:count]

    def stored(self) -> dict[str, Any]:
        return {"labels": {key: getattr(self, key) for key in _STORED}}
