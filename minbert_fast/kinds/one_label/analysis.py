"""The numbers behind the plots of classes and scores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.one_label.labels import Labels

OVERLAP_BANDS = 5


@dataclass(frozen=True)
class Rates:
    """Of `totals` examples in each group, `hits` had the property."""

    hits: np.ndarray
    totals: np.ndarray

    @classmethod
    def count(cls, groups: np.ndarray, hit: np.ndarray, size: int) -> "Rates":
        groups = groups.astype(np.int64)
        return cls(np.bincount(groups[hit], minlength=size), np.bincount(groups, minlength=size))

    @property
    def values(self) -> np.ndarray:
        """NaN for an empty group."""
        return self.hits / np.where(self.totals, self.totals, np.nan)


def confusion(outcome: Outcome, classes: int) -> np.ndarray:
    """Counts, [label, prediction]."""
    cells = (outcome.labels * classes + outcome.predictions).astype(np.int64)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def class_accuracy(outcome: Outcome, classes: int) -> Rates:
    return Rates.count(outcome.labels, outcome.predictions == outcome.labels, classes)


def word_overlap(first: str, second: str) -> float:
    """The Jaccard index of the two texts' sets of words."""
    a, b = (set(re.findall(r"\w+", text.casefold())) for text in (first, second))
    return len(a & b) / max(1, len(a | b))


def errors_by_overlap(pairs: Sequence[Sequence[str]], wrong: np.ndarray) -> Rates:
    """In equal bands of overlap from 0 to 1. A band holds its lower edge."""
    overlaps = np.array([word_overlap(*pair) for pair in pairs])
    edges = np.arange(1, OVERLAP_BANDS) / OVERLAP_BANDS
    return Rates.count(np.digitize(overlaps, edges), wrong, OVERLAP_BANDS)


def label_shares(values: np.ndarray, counts: np.ndarray | None, labels: Labels) -> np.ndarray:
    """The share of each class, or of each fifth of the scores' range."""
    edges = np.arange((labels.classes or labels.top) + 1)
    totals, _ = np.histogram(np.clip(values, 0, labels.top), edges, weights=counts)
    return totals / totals.sum()
