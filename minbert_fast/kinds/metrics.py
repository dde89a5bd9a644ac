"""Dev scores, and their bootstrap intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Outcome:
    """A task's dev examples, one entry each."""

    metric: str
    labels: np.ndarray
    predictions: np.ndarray
    losses: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Outcome":
        return Outcome(self.metric, self.labels[rows], self.predictions[rows], self.losses[rows])


Outcomes = Mapping[str, Outcome]


def are_finite(outcomes: Outcomes) -> bool:
    return all(np.isfinite([each.predictions, each.losses]).all() for each in outcomes.values())


def accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.mean(labels == predictions))


def pearson(labels: np.ndarray, predictions: np.ndarray) -> float:
    """0 when either side is constant, where the correlation has no value."""
    if np.ptp(labels) == 0 or np.ptp(predictions) == 0:
        return 0.0
    return float(np.corrcoef(labels, predictions)[0, 1])


METRICS = {"accuracy": accuracy, "pearson": pearson}


class RunningScore:
    """A task's metric over batches, in constant memory."""

    def __init__(self, metric: str) -> None:
        self._metric, self.count, self._correct = metric, 0, 0
        self._origin, self._sums, self._products = np.zeros(2), np.zeros(2), np.zeros((2, 2))

    def add(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        pairs = np.stack([labels, predictions], axis=1).astype(np.float64)
        if not self.count:
            # Measured from the first pair, a constant side has a spread of exactly 0.
            self._origin = pairs[0].copy()
        pairs -= self._origin
        self.count += len(pairs)
        self._correct += int(np.sum(labels == predictions))
        self._sums += pairs.sum(0)
        self._products += pairs.T @ pairs

    @property
    def value(self) -> float:
        if self._metric == "accuracy":
            return self._correct / self.count
        spread = self._products - np.outer(self._sums, self._sums) / self.count
        scale = np.sqrt(spread.diagonal().prod())
        return float(spread[0, 1] / scale) if scale else 0.0


def overall(scores: Mapping[str, Any], tasks: Mapping[str, Any]) -> Any:
    """The tasks' mean, with a correlation moved from -1..1 to 0..1. `tasks` name their metrics."""
    on_one_scale = [
        (value + 1) / 2 if tasks[task].metric == "pearson" else value
        for task, value in scores.items()
    ]
    return sum(on_one_scale) / len(on_one_scale)


def score(outcome: Outcome) -> float:
    return METRICS[outcome.metric](outcome.labels, outcome.predictions)


def scores(outcomes: Outcomes) -> dict[str, float]:
    """Each task's score, and "overall"."""
    by_task = {task: score(outcome) for task, outcome in outcomes.items()}
    return {**by_task, "overall": overall(by_task, outcomes)}


def intervals(outcomes: Outcomes) -> dict[str, list[float]]:
    """95% percentile intervals for `scores`, from resampling each task's examples."""
    return {name: _middle_95(each) for name, each in _resampled_scores(outcomes).items()}


def gain_intervals(first: Outcomes, second: Outcomes) -> dict[str, list[float]]:
    """For the first model's scores less the second's, on the same examples. Both get the same
    resamples, so examples that are hard for both widen nothing."""
    others = _resampled_scores({task: second[task] for task in first})
    return {
        name: _middle_95(each - others[name]) for name, each in _resampled_scores(first).items()
    }


def _resampled_scores(outcomes: Outcomes) -> dict[str, np.ndarray]:
    rng, resampled = np.random.default_rng(0), {}
    for task, outcome in outcomes.items():
        draws = (rng.integers(len(outcome), size=len(outcome)) for _ in range(_RESAMPLES))
        resampled[task] = np.array([score(outcome.take(rows)) for rows in draws])
    return resampled | {"overall": overall(resampled, outcomes)}


def _middle_95(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()
