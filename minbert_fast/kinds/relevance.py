"""Scores of a ranking, as trec_eval computes them. A grade above 0 is relevant, and is the gain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minbert_fast.kinds.metrics import Metric, of_each

# The grades in the ranking's order, and all of the query's grades.
Graded = tuple[np.ndarray, np.ndarray]


def _average_precision(ranked: np.ndarray, grades: np.ndarray) -> float:
    ranks = np.flatnonzero(ranked > 0) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / (grades > 0).sum())


def _reciprocal_rank(ranked: np.ndarray, grades: np.ndarray) -> float:
    places = np.flatnonzero(ranked[:10] > 0)
    return 1 / (1 + int(places[0])) if len(places) else 0.0


def _ndcg(ranked: np.ndarray, grades: np.ndarray) -> float:
    def gain(order: np.ndarray) -> float:
        return float((order[:10] / np.log2(2 + np.arange(len(order[:10])))).sum())

    return gain(ranked) / gain(np.sort(grades)[::-1])


def _recall(ranked: np.ndarray, grades: np.ndarray) -> float:
    return float((ranked[:100] > 0).sum() / (grades > 0).sum())


_SCORES = {
    "map": _average_precision,
    "mrr@10": _reciprocal_rank,
    "ndcg@10": _ndcg,
    "recall@100": _recall,
}


def metrics(graded: Callable[[Any, Any], Graded], *names: str) -> tuple[Metric, ...]:
    """`graded` takes a label and a prediction. A query with nothing relevant does not count."""

    def metric(name: str) -> Metric:
        def count(label: Any, prediction: Any) -> tuple[float, float]:
            ranked, grades = graded(label, prediction)
            return (_SCORES[name](ranked, grades), 1) if (grades > 0).any() else (0, 0)

        return of_each(name, count)

    return tuple(map(metric, names))
