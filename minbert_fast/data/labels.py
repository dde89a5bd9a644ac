"""A task's labels: as users spell them, and as the numbers that a model learns."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minbert_fast.errors import InputError

MAX_CLASSES = 10_000
# Every score is learnt on STS's scale, so that one learning rate suits prices and fractions alike.
_TOP_SCORE = 5
_FEW = 20  # More whole numbers than this could as well be a score.
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NO_AND_YES = (
    *(("false", "true"), ("no", "yes")),
    *((f"not {word}", word) for word in ("duplicate", "equivalent", "paraphrase")),
)
_ORDERED_WORDS = (*_NO_AND_YES, ("negative", "positive"), ("negative", "neutral", "positive"))
_KIND = "--kind, or kind in a task's settings"


def number(text: str) -> float | None:
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def class_key(text: str) -> str | float:
    """Equal for two spellings of one class."""
    if (value := number(text)) is not None:
        return int(text) if text.isdecimal() and len(text) < 100 else value
    return " ".join(text.casefold().replace("_", " ").split())


def quoted(text: str) -> str:
    return json.dumps(text[:40], ensure_ascii=False)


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
    def _places(self) -> dict[str | float, int]:
        places = {class_key(name): place for place, name in enumerate(self.names)}
        if tuple(places) == (0, 1):
            places |= {word: place for pair in _NO_AND_YES for place, word in enumerate(pair)}
        return places

    def parse(self, text: str) -> float | None:
        if self.names:
            return self._places.get(class_key(text))
        value = number(text)
        if value is None or self._may_group_thousands(text):
            return None
        is_outside = self.is_bounded and not self.low <= value <= self.high
        return None if is_outside else (value - self.low) / self.unit

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        """Undoes `decode`."""
        if self.names:
            return np.array([self._places[class_key(str(value))] for value in values], dtype=float)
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
        is_small = self.is_bounded and max(-self.low, self.high) < 1000
        return not (self.names or is_small) and bool(_THOUSANDS.fullmatch(text))

    def __str__(self) -> str:
        if not self.names:
            return "a number" + f" from {self.low:g} to {self.high:g}" * self.is_bounded
        if self.names == tuple(map(str, range(self.classes))):
            return f"a whole number from 0 to {self.top}"
        more = f" and {self.classes - 8:,} more" * (self.classes > 8)
        return f"one of {', '.join(map(quoted, self.names[:8]))}{more}"


def infer_labels(
    file: str, column: str, first_lines: Mapping[str, int], kind: str | None
) -> Labels:
    """`first_lines` has each spelling of a label, and the line where it first occurs."""
    numbers = {text: number(text) for text in first_lines}
    words = [text for text, value in numbers.items() if value is None]
    values = {value for value in numbers.values() if value is not None}
    if words and (kind == "score" or (kind is None and len(values) > len(words))):
        raise InputError(
            f"{file}, line {first_lines[words[0]]}: {column} is {quoted(words[0])}, and not a "
            f"number; mend the line, or if it is a class, give classes as {_KIND}"
        )
    are_whole = all(value.is_integer() for value in values)
    if kind is None and not words and are_whole and len(values) > _FEW:
        raise InputError(
            f"{file}: {column} has {len(values):,} different whole numbers, which could be classes "
            f"or a score; say which with {_KIND}"
        )
    if len({*map(class_key, first_lines)}) < 2:
        raise InputError(f"{file}: {column} is always {quoted(next(iter(first_lines)))}")
    if kind == "score" or not (kind or words or are_whole):
        return Labels(column, low=min(values), high=max(values), is_bounded=False)
    return _classes(file, column, list(first_lines), are_numbers=not words)


def _classes(file: str, column: str, spellings: list[str], are_numbers: bool) -> Labels:
    names: dict[Any, str] = {}
    for text in spellings:
        key = class_key(text)
        names.setdefault(key, text if isinstance(key, str | int) else f"{key:.15g}")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{file}: {column} has more than {MAX_CLASSES:,} classes, the limit")
    known = next((words for words in _ORDERED_WORDS if names.keys() == {*words}), None)
    order = known or (sorted(names) if are_numbers else sorted(names, key=str))
    return Labels(column, tuple(names[key] for key in order), are_numbers or bool(known))
