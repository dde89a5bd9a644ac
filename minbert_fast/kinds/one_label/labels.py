"""A task's labels: as users spell them, and as the numbers that a model learns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minbert_fast.data.spellings import class_key, number, quoted, score

MAX_CLASSES = 10_000
# Every score is learnt on STS's scale, so that one learning rate suits prices and fractions alike.
_TOP_SCORE = 5
THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
NO_AND_YES = (
    *(("false", "true"), ("no", "yes")),
    *((f"not {word}", word) for word in ("duplicate", "equivalent", "paraphrase")),
)


@dataclass(frozen=True)
class Labels:
    """Classes, which a model knows by their places in `names`; or scores from `low` to `high`."""

    column: str
    names: tuple[str, ...] = ()
    has_order: bool = True  # False where the names are only sorted.
    low: float = 0.0
    high: float = _TOP_SCORE
    is_bounded: bool = True  # False where `low` and `high` are only the training data's extremes.

    @property
    def are_classes(self) -> bool:
        return bool(self.names)

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def top(self) -> int:
        """A model's targets run from 0 to this."""
        return self.classes - 1 if self.names else _TOP_SCORE

    @property
    def unit(self) -> float:
        """The score that 1 in a model's output stands for."""
        return (self.high - self.low) / _TOP_SCORE

    @cached_property
    def values(self) -> np.ndarray:
        """The classes as users get them: whole numbers if they all are, and else text."""
        are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.names)
        return np.array(self.names).astype(np.int64 if are_whole else object)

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

    def _place(self, text: str) -> int | None:
        if text in self._places_by_name:
            return self._places_by_name[text]
        if (key := class_key(text)) in self._places_by_key:
            return self._places_by_key[key]
        return self._places_by_value.get(number(text))

    def parse(self, text: str) -> float | None:
        if self.names:
            return self._place(text)
        value = score(text)
        if value is None or self._may_group_thousands(text):
            return None
        is_outside = self.is_bounded and not self.low <= value <= self.high
        return None if is_outside else (value - self.low) / self.unit

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        """Undoes `decode`."""
        if self.names:
            return np.array([self._place(str(value)) for value in values], dtype=float)
        return (np.array(values) - self.low) / self.unit

    def decode(self, targets: np.ndarray) -> np.ndarray:
        if self.names:
            return self.values[targets.astype(np.int64)]
        return self.low + self.unit * targets

    def why_not(self, text: str) -> str:
        fault = f"{self.column} is {quoted(text)}"
        if self._may_group_thousands(text):
            return f"{fault}, whose comma could mark decimals or thousands; write it without one"
        return f"{fault}; expected {self}"

    def _may_group_thousands(self, text: str) -> bool:
        # A score may pass the training data's extremes, but hardly tenfold.
        is_small = max(-self.low, self.high) < (1000 if self.is_bounded else 100)
        return not (self.names or is_small) and bool(THOUSANDS_COMMA.fullmatch(text))

    def __str__(self) -> str:
        if not self.names:
            return "a number" + f" from {self.low:g} to {self.high:g}" * self.is_bounded
        if self.names == tuple(map(str, range(self.classes))):
            return f"a whole number from 0 to {self.top}"
        more = f" and {self.classes - 8:,} more" * (self.classes > 8)
        return f"one of {', '.join(map(quoted, self.names[:8]))}{more}"
