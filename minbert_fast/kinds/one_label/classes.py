"""Classes, which a model knows by their places in `names`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from minbert_fast.data.spellings import class_key, number, quoted
from minbert_fast.kinds.metrics import ACCURACY
from minbert_fast.kinds.one_label.labels import Labels

MAX_CLASSES = 10_000
NO_AND_YES = (
    *(("false", "true"), ("no", "yes")),
    *((f"not {word}", word) for word in ("duplicate", "equivalent", "paraphrase")),
)
_IN_A_NOTE, _IN_AN_ERROR = 100, 8


@dataclass(frozen=True)
class Classes(Labels):
    names: tuple[str, ...] = ()
    has_order: bool = True
    label_type: str = ""  # bool, float or str, where a table in memory had such cells.

    name, metrics, tolerance = "classes", (ACCURACY,), 0.0

    @property
    def top(self) -> int:
        return self.classes - 1

    @property
    def default_loss(self) -> str:
        return "binary-cross-entropy" if self.classes == 2 else "cross-entropy"

    @property
    def marks_similar_pairs(self) -> bool:
        return self.classes == 2 and self.has_order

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
        return {"kind": Classes.name, "classes": self._counts(targets)}

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        shown = [f"{name}: {count:,}" for name, count in self._counts(targets).items()]
        if self.classes > _IN_A_NOTE:
            shown[_IN_A_NOTE:] = [f"and {self.classes - _IN_A_NOTE:,} more"]
        return [f"{task}'s classes, with their train examples: {', '.join(shown)}"]

    def stored(self) -> dict[str, Any]:
        return super().stored() | ({"label_type": self.label_type} if self.label_type else {})

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        own = stored["labels"]
        return cls(
            own["column"], tuple(own["names"]), own["has_order"], stored.get("label_type", "")
        )

    def _counts(self, targets: np.ndarray) -> dict[str, int]:
        counts = np.bincount(targets.astype(np.int64), minlength=self.classes)
        return dict(zip(self.names, counts.tolist(), strict=True))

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


class Ordered(Classes):
    """A near miss costs less than a far one."""

    name = "ordered"

    @property
    def default_loss(self) -> str:
        return "ordinal"
