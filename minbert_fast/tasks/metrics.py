"""Dev scores, and their bootstrap intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minbert_fast.tasks.builtin import TASKS

_RESAMPLES = 1000

# For each task: (labels, predictions).
Outcomes = Mapping[str, tuple[np.ndarray, np.ndarray]]


def accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.mean(labels == predictions))


def pearson(labels: np.ndarray, predictions: np.ndarray) -> float:
    """0 when either side is constant, where the correlation has no value."""
    if np.ptp(labels) == 0 or np.ptp(predictions) == 0:
        return 0.0
    return float(np.corrcoef(labels, predictions)[0, 1])


METRICS = {"accuracy": accuracy, "pearson": pearson}


def overall(scores: Mapping[str, Any]) -> Any:
    """The tasks' mean, with a correlation moved from -1..1 to 0..1."""
    on_one_scale = [
        (score + 1) / 2 if TASKS[task].metric == "pearson" else score
        for task, score in scores.items()
    ]
    return sum(on_one_scale) / len(on_one_scale)


def scores(outcomes: Outcomes) -> dict[str, float]:
    """Each task's score, and "overall"."""
    by_task = {task: METRICS[TASKS[task].metric](*pair) for task, pair in outcomes.items()}
    return {**by_task, "overall": overall(by_task)}


def intervals(outcomes: Outcomes) -> dict[str, list[float]]:
    """95% percentile intervals for `scores`, from resampling each task's examples."""
    rng, resampled = np.random.default_rng(0), {}
    for task, (labels, predictions) in outcomes.items():
        metric = METRICS[TASKS[task].metric]
        draws = (rng.integers(len(labels), size=len(labels)) for _ in range(_RESAMPLES))
        resampled[task] = np.array([metric(labels[rows], predictions[rows]) for rows in draws])
    resampled["overall"] = overall(resampled)
    return {name: np.quantile(each, [0.025, 0.975]).tolist() for name, each in resampled.items()}
