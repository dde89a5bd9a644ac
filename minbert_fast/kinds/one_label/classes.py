"""Classes, which a model knows by their places in `names`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from minbert_fast.data.spellings import class_key, number, quoted
from minbert_fast.kinds.kind import Table
from minbert_fast.kinds.metrics import ACCURACY, Metric, Outcome
from minbert_fast.kinds.one_label.analysis import class_table
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.metrics import MACRO_F1, of_two_classes

MAX_CLASSES = 10_000
NO_AND_YES = (
    *(("false", "true"), ("no", "yes")),
    *((f"not {word}", word) for word in ("duplicate", "equivalent", "paraphrase")),
)
_IN_A_NOTE, _IN_AN_ERROR = 100, 8
# Accuracy misleads where the commonest class is this many times the middle one, or the rarest.
_TIMES_THE_MIDDLE, _TIMES_THE_RAREST = 3, 10


@dataclass(frozen=True)
class Classes(Labels):
    names: tuple[str, ...] = ()
    has_order: bool = True
    label_type: str = ""  # bool, float or str, where a table in memory had such cells.
    positive: int = 1  # Of two classes, the one that precision, recall and a threshold are for.

    name, tolerance = "classes", 0.0

    @property
    def top(self) -> int:
        return self.classes - 1

    @property
    def default_loss(self) -> str:
        return "binary-cross-entropy" if self.classes == 2 else "cross-entropy"

    @property
    def marks_similar_pairs(self) -> bool:
        return self.classes == 2 and self.has_order

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return ACCURACY, MACRO_F1, *(of_two_classes(self.positive) if self.classes == 2 else ())

    def with_rare_positive(self, targets: np.ndarray) -> Self:
        """Where the order of two classes is only the alphabet's, the rare one is the one sought."""
        if self.classes != 2 or self.has_order or not self._is_unbalanced(targets):
            return self
        return replace(self, positive=int(self.counts(targets).argmin()))

    def suited_metric(self, targets: np.ndarray) -> str | None:
        if not self._is_unbalanced(targets):
            return None
        seeks_the_rare = self.classes == 2 and self.counts(targets).argmin() == self.positive
        return "f1" if seeks_the_rare else MACRO_F1.name

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.int64)

    def constant_answers(self, targets: np.ndarray) -> list[Any]:
        commonest = int(self.counts(targets).argmax())
        return [commonest, 1 - commonest] if self.classes == 2 else [commonest]

    def table(self, outcome: Outcome) -> Table:
        return class_table(outcome, self.names)

    def with_label_type(self, label_type: type | None) -> Self:
        fits = {
            str: True,
            bool: self.names == ("false", "true"),
            float: None not in map(number, self.names),
        }
        if label_type is None or not fits.get(label_type):
            return self
        return replace(self, label_type=label_type.__name__)

    @cached_property
    def values(self) -> np.ndarray:
        """Without a `label_type`, they are whole numbers if they all can be, and else text."""
        if self.label_type == "bool":
            return np.array([False, True])
        are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.names)
        if are_whole and self.label_type != "str":
            return np.array(self.names).astype(np.int64)
        if self.label_type == "float":
            return np.array(list(map(number, self.names)))
        return np.array(self.names).astype(object)

    def parse(self, text: str) -> int | None:
        if text in self._places_by_name:
            return self._places_by_name[text]
        if (key := class_key(text)) in self._places_by_key:
            return self._places_by_key[key]
        return self._places_by_value.get(number(text))

    def __str__(self) -> str:
        if self.names == tuple(map(str, range(self.classes))):
            return f"a whole number from 0 to {self.top}"
        shown = f"one of {', '.join(map(quoted, self.names[:_IN_AN_ERROR]))}"
        more = self.classes - _IN_AN_ERROR
        return f"{shown} and {more:,} more" if more > 0 else shown

    def decode(self, targets: np.ndarray) -> np.ndarray:
        return self.values[targets.astype(np.int64)]

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        return self.stack([self.parse(str(value)) for value in values])

    @property
    def summary(self) -> str:
        return f"{self.classes} classes"

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        return {"kind": Classes.name, "classes": self._counts_by_name(targets)}

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        shown = [f"{name}: {count:,}" for name, count in self._counts_by_name(targets).items()]
        if self.classes > _IN_A_NOTE:
            shown[_IN_A_NOTE:] = [f"and {self.classes - _IN_A_NOTE:,} more"]
        return [f"{task}'s classes, with their train examples: {', '.join(shown)}"]

    def stored(self) -> dict[str, Any]:
        stored = super().stored() | ({"label_type": self.label_type} if self.label_type else {})
        return stored | ({"positive": self.positive} if self.classes == 2 else {})

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        own = stored["labels"]
        later = {key: stored[key] for key in ("label_type", "positive") if key in stored}
        return cls(own["column"], tuple(own["names"]), own["has_order"], **later)

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets.astype(np.int64), minlength=self.classes)

    def _counts_by_name(self, targets: np.ndarray) -> dict[str, int]:
        return dict(zip(self.names, self.counts(targets).tolist(), strict=True))

    def _is_unbalanced(self, targets: np.ndarray) -> bool:
        sizes = sorted(filter(None, self.counts(targets)))
        rarest, middle, commonest = sizes[0], sizes[(len(sizes) - 1) // 2], sizes[-1]
        return commonest >= min(_TIMES_THE_MIDDLE * middle, _TIMES_THE_RAREST * rarest)

    @cached_property
    def _places_by_name(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def _places_by_key(self) -> dict[str | int, int]:
        places = {class_key(name): place for place, name in enumerate(self.names)}
        if tuple(places) == (0, 1):
            places |= {word: place for pair in NO_AND_YES for place, word in enumerate(pair)}
        return places

    @cached_property
    def _places_by_value(self) -> dict[float | None, int]:
        """So 0.50 finds the class 0.5. Empty where classes are codes that share a value."""
        values = [(number(name), place) for place, name in enumerate(self.names)]
        numbers = [each for each in values if each[0] is not None]
        return dict(numbers) if len(dict(numbers)) == len(numbers) else {}


class StockClasses(Classes):
    """A stock classifier's, which a file may also give by their numbers."""

    def parse(self, text: str) -> int | None:
        if (place := super().parse(text)) is not None or any(map(str.isdecimal, self.names)):
            return place
        return Classes("", tuple(map(str, range(self.classes)))).parse(text)

    def __str__(self) -> str:
        return f"{super().__str__()}, or its number from 0"


class Ordered(Classes):
    """A near miss costs less than a far one."""

    name = "ordered"

    @property
    def default_loss(self) -> str:
        return "ordinal"
