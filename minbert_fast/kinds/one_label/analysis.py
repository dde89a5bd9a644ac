"""The numbers behind the plots of classes and scores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minbert_fast.kinds.kind import Table
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.one_label.labels import Labels

OVERLAP_BANDS = 5
CLASSES_SIDE_BY_SIDE = 10  # More would not be legible.
_CLASSES_LISTED = 200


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


def class_table(outcome: Outcome, names: Sequence[str]) -> Table:
    """Precision, recall and F1 of each class that is someone's label or prediction."""
    is_right = outcome.predictions == outcome.labels
    recall = class_accuracy(outcome, len(names))
    precision = Rates.count(outcome.predictions, is_right, len(names))
    f1 = Rates(2 * recall.hits, recall.totals + precision.totals)
    rates = np.column_stack([precision.values, recall.values, f1.values])
    listed, note = np.flatnonzero(f1.totals), "A dash marks a share of no examples."
    if len(listed) > CLASSES_SIDE_BY_SIDE:
        note = f"The lowest F1 comes first. {note}"
        listed = listed[np.argsort(rates[listed, 2], kind="stable")]
    if len(listed) > _CLASSES_LISTED:
        note += f" {len(listed) - _CLASSES_LISTED:,} better classes are left out."

    def row(place: int) -> tuple[str, ...]:
        wrong = outcome.predictions[(outcome.labels == place) & ~is_right].astype(np.int64)
        mistakes = np.bincount(wrong, minlength=1)
        usual = f"{names[int(mistakes.argmax())]} ({mistakes.max():,})" if len(wrong) else ""
        shares = ("-" if np.isnan(rate) else f"{rate:.2f}" for rate in rates[place])
        return names[place], f"{recall.totals[place]:,}", *shares, usual

    header = "Class", "Examples", "Precision", "Recall", "F1", "Most often taken for"
    return Table("By class", note, header, list(map(row, listed[:_CLASSES_LISTED].tolist())))


def precision_recall(
    is_right: np.ndarray, confidences: np.ndarray, sought: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of the answers at or above each confidence, from the highest down. `sought` right answers
    would make a recall of 1."""
    order = np.argsort(-confidences, kind="stable")
    ends = np.flatnonzero(np.diff(confidences[order], append=-np.inf))
    hits = np.cumsum(is_right[order])[ends]
    return hits / (ends + 1), hits / max(1, sought)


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
