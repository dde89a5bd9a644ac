"""Scores, and their bootstrap intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Metric:
    """Written once, for dev scores, `evaluate` and the bootstrap."""

    name: str
    # From labels and predictions to [examples, any number].
    statistics: Callable[[np.ndarray, np.ndarray], np.ndarray]
    reduce: Callable[[np.ndarray], float]
    # Whether `reduce` needs only the columns' sums, so that a file's rows need not be kept.
    is_additive: bool = True
    # The values that count as 0 and as 1 in the overall score. For an error, `best` is the lower.
    worst: float = 0.0
    best: float = 1.0
    reads_confidences: bool = False  # In place of predictions.
    is_reciprocal: bool = False  # Then it falls from infinity to 1, and 1 / it counts overall.

    def __call__(self, outcome: "Outcome") -> float:
        return self.reduce(self.by_example(outcome))

    def by_example(self, outcome: "Outcome") -> np.ndarray:
        answers = outcome.confidences if self.reads_confidences else outcome.predictions
        assert answers is not None
        return self.statistics(outcome.labels, answers)

    def from_0_to_1(self, value: Any) -> Any:
        if self.is_reciprocal:
            return 1 / value
        return (value - self.worst) / (self.best - self.worst)


def _hits(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.column_stack([labels == predictions, np.ones(len(labels))])


def ratio_of_sums(statistics: np.ndarray) -> float:
    """0 where nothing is counted, as for the precision of a class that is never predicted."""
    above, below = statistics.sum(0)
    return float(above / below) if below else 0.0


def of_each(name: str, count: Callable[[Any, Any], tuple[float, float]]) -> Metric:
    """A ratio of sums, to which `count` gives each example's part from its label and prediction."""

    def statistics(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return np.array(list(map(count, labels, predictions)), float).reshape(-1, 2)

    return Metric(name, statistics, ratio_of_sums)


def side_by_side(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.column_stack([labels, predictions])


def correlation(pairs: np.ndarray) -> float:
    """0 when either side is constant, where the correlation has no value."""
    labels, predictions = pairs.T
    if np.ptp(labels) == 0 or np.ptp(predictions) == 0:
        return 0.0
    return float(np.corrcoef(labels, predictions)[0, 1])


ACCURACY = Metric("accuracy", _hits, ratio_of_sums)
# Sums of squares would lose the digits in which nearly equal predictions differ.
PEARSON = Metric("pearson", side_by_side, correlation, is_additive=False, worst=-1.0)


@dataclass(frozen=True)
class Outcome:
    """A task's examples, one entry each. Labels and predictions are both in the form of targets."""

    metric: Metric
    labels: np.ndarray
    predictions: np.ndarray
    losses: np.ndarray
    confidences: np.ndarray | None = None  # As `HeadSpec.confidences` gives them.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def columns(self) -> list[np.ndarray]:
        columns = self.labels, self.predictions, self.losses, self.confidences
        return [column for column in columns if column is not None]

    @classmethod
    def joined(cls, parts: Sequence["Outcome"]) -> "Outcome":
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(parts[0].metric, *map(np.concatenate, columns))

    def take(self, rows: np.ndarray) -> "Outcome":
        return Outcome(self.metric, *(column[rows] for column in self.columns))


Outcomes = Mapping[str, Outcome]


class RunningScore:
    """A metric over the parts of a file."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._parts: list[np.ndarray] = []

    def add(self, outcome: Outcome) -> None:
        self._parts.append(self.metric.by_example(outcome))
        if self.metric.is_additive:
            self._parts = [np.concatenate(self._parts).sum(0, keepdims=True)]

    @property
    def value(self) -> float:
        return self.metric.reduce(np.concatenate(self._parts))


def are_finite(outcomes: Outcomes) -> bool:
    arrays = (x for each in outcomes.values() for x in (each.predictions, each.losses))
    return all(np.isfinite(array).all() for array in arrays if array.dtype != object)


def overall(scores: Mapping[str, Any], tasks: Mapping[str, Any]) -> Any:
    """The tasks' mean, with each score moved to 0..1. Each of `tasks` has a `metric`."""
    on_one_scale = [tasks[task].metric.from_0_to_1(value) for task, value in scores.items()]
    return sum(on_one_scale) / len(on_one_scale)


def scores(outcomes: Outcomes) -> dict[str, float]:
    """Each task's score, and "overall"."""
    by_task = {task: each.metric(each) for task, each in outcomes.items()}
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
        statistics = outcome.metric.by_example(outcome)
        resampled[task] = np.array([outcome.metric.reduce(statistics.take(x, 0)) for x in draws])
    return resampled | {"overall": overall(resampled, outcomes)}


def _middle_95(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()
