"""What a constant answer would score, and a warning for a model that does no better."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import Outcome


def scores_of(task: Task, outcome: Outcome) -> dict[str, float]:
    return {metric.name: metric(outcome) for metric in task.metrics}


def best_constant(task: Task, train: np.ndarray, labels: np.ndarray) -> dict[str, Any] | None:
    """An answer that `train` suggests, and its scores on `labels`. None if the kind has none."""
    zeros = np.zeros(len(labels))
    outcomes = [
        Outcome(task.metric, labels, task.kind.stack([answer]).repeat(len(labels), 0), zeros, zeros)
        for answer in task.kind.constant_answers(train)
    ]
    if not outcomes:
        return None
    best = max(outcomes, key=lambda each: task.metric.from_0_to_1(task.metric(each)))
    (answer,) = task.kind.decode(best.predictions[:1]).tolist()
    return {"answer": task.kind.spell(answer), "scores": scores_of(task, best)}


def warning(task: Task, score: float, interval: Sequence[float], constant: float) -> str | None:
    rescaled = task.metric.from_0_to_1
    if min(map(rescaled, [score, *interval])) > rescaled(constant):
        return None
    how = "not clearly" if rescaled(score) > rescaled(constant) else "no"
    return (
        f"Warning: on {task.name}, the model is {how} better than a "
        f"constant answer: its {task.metric.name} is {score:.3f} ({interval[0]:.3f} to "
        f"{interval[1]:.3f}), against {constant:.3f}. Check the columns and the labels, add "
        "examples, or train for longer"
    )
