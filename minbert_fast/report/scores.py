"""Rows of a score table: a run's own, and those that the two reports published."""

import re
from dataclasses import dataclass, field
from typing import Any

from minbert_fast.course.published import BEST_PUBLISHED
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.spellings import quoted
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


def short_score(score: float, spec: str = ".3f") -> str:
    """As the docs write it, which is without a leading zero."""
    return without_leading_zeros(format(score, spec))


def without_leading_zeros(text: str) -> str:
    return re.sub(r"\b0\.", ".", text)


def task_names(metrics: dict[str, Any]) -> list[str]:
    return [name for name in metrics["dev"] if name != "overall"]


def run_row(title: str, metrics: dict[str, Any]) -> ScoreRow:
    dev = metrics["dev"]
    # A task's first entry is the score that counts.
    scores = {name: x for name in task_names(metrics) for x in list(dev[name].values())[:1]}
    return ScoreRow(title, scores | {"overall": dev["overall"]}, metrics["intervals"])


def constant_row(metrics: dict[str, Any]) -> ScoreRow:
    constant = metrics.get("constant", {})
    scores = {task: each["scores"][_counting(metrics, task)] for task, each in constant.items()}
    return ScoreRow("A constant answer", scores)


def all_scores(metrics: dict[str, Any], task: str) -> str:
    """A sentence, with the constant answer's score beside the model's."""
    own = {key: value for key, value in metrics["dev"][task].items() if key != "examples"}
    listed = ", ".join(
        f"{name} {score:.3f}" for name, score in own.items() if not isinstance(score, dict)
    )
    if not (constant := metrics.get("constant", {}).get(task)):
        return listed
    name = _counting(metrics, task)
    answer, score = quoted(constant["answer"]), constant["scores"][name]
    return f"{listed}. Always answering {answer} gives {name} {score:.3f}"


def _counting(metrics: dict[str, Any], task: str) -> str:
    return next(iter(metrics["dev"][task]))


def reported_row(title: str, reported: dict[str, Any]) -> ScoreRow:
    scores = {task: reported[task] for task in BUILT_IN}
    return ScoreRow(title, scores | {"overall": overall(scores, BUILT_IN)})


def published_rows(reported: dict[str, Any] | None) -> list[ScoreRow]:
    """What was published for the run's own system, if anything, and each report's best."""
    own = [reported_row(f"{reported['source']}, this system", reported)] if reported else []
    best = (reported_row(f"{name}, best system", each) for name, each in BEST_PUBLISHED.items())
    return [*own, *best]
