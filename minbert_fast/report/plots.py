"""The curves on a run's page."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from minbert_fast.kinds.charts import GREY, Plot, finish, new_axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    "sst": "#0072b2",
    "quora": "#d55e00",
    "sts": "#009e73",
    "overall": "#222222",
    "quora ranking": "#e69f00",
    "mlm": "#cc79a7",
}
_CURVE_POINTS = 40


def colour(task: str) -> str:
    return _COLOURS.get(task, _COLOURS["sst"])


def training_loss(history: dict[str, Any]) -> Plot:
    axes = _over_steps(history, "loss")
    by_task = defaultdict(list)
    for step in history["steps"]:
        if step["loss"] is not None:
            by_task[step["task"]].append((step["step"], step["loss"]))
    for task, points in by_task.items():
        steps, losses = zip(*points, strict=True)
        _line(axes, task, *smoothed(steps, losses, _CURVE_POINTS))
    return finish(axes, "Training loss", "Each point is the mean of neighbouring steps.")


def dev_curves(history: dict[str, Any], tasks: Sequence[str], examples: int) -> list[Plot]:
    curve, plots = history["dev_curve"], []
    for what, keys in (
        ("score", {name: name for name in (*tasks, "overall")}),
        ("loss", {name: f"{name}_loss" for name in tasks}),
    ):
        axes = _over_steps(history, what)
        for name, key in keys.items():
            _line(axes, name, [point["step"] for point in curve], [point[key] for point in curve])
        plots.append(finish(axes, f"Dev {what}", f"On up to {examples:,} dev examples a task."))
    return plots


def _over_steps(history: dict[str, Any], y: str) -> Axes:
    axes = new_axes("step", y)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlim(0, history["stage_ends"][-1] * 1.03)
    for end in history["stage_ends"][:-1]:
        axes.axvline(end + 0.5, color=GREY, linestyle=":")
    return axes


def _line(axes: Axes, name: str, x: Sequence[float], y: Sequence[float]) -> None:
    colour = _COLOURS.get(name)
    axes.plot(x, y, marker="o" if len(x) < 15 else "", markersize=3, color=colour, label=name)


def smoothed(
    steps: Sequence[int], values: Sequence[float], points: int
) -> tuple[list[float], list[float]]:
    """At most `points` means of neighbouring steps."""
    parts = np.array_split(np.column_stack([steps, values]), min(points, len(steps)))
    return [part[:, 0].mean() for part in parts], [part[:, 1].mean() for part in parts]
