"""Rows of a score table: a run's own, and those that the two reports published."""

from dataclasses import dataclass, field
from typing import Any

from minbert_fast.course.published import BEST_PUBLISHED
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds.metrics import overall


@dataclass(frozen=True)
class ScoreRow:
    title: str
    scores: dict[str, float]
    intervals: dict[str, list[float]] = field(default_factory=dict)

    def score(self, name: str) -> str:
        return f"{self.scores[name]:.3f}" if name in self.scores else "-"

    def interval(self, name: str) -> str:
        return "({:.3f} to {:.3f})".format(*self.intervals[name]) if name in self.intervals else ""


def task_names(metrics: dict[str, Any]) -> list[str]:
    return [name for name in metrics["dev"] if name != "overall"]


def run_row(title: str, metrics: dict[str, Any]) -> ScoreRow:
    dev = metrics["dev"]
    # A task's first entry is the score that counts.
    scores = {name: x for name in task_names(metrics) for x in list(dev[name].values())[:1]}
    return ScoreRow(title, scores | {"overall": dev["overall"]}, metrics["intervals"])


def reported_row(title: str, reported: dict[str, Any]) -> ScoreRow:
    scores = {task: reported[task] for task in BUILT_IN}
    return ScoreRow(title, scores | {"overall": overall(scores, BUILT_IN)})


def published_rows(reported: dict[str, Any] | None) -> list[ScoreRow]:
    """What was published for the run's own system, if anything, and each report's best."""
    own = [reported_row(f"{reported['source']}, this system", reported)] if reported else []
    best = (reported_row(f"{name}, best system", each) for name, each in BEST_PUBLISHED.items())
    return [*own, *best]
