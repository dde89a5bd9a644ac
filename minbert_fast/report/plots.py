"""The page's plots. Draw them under `plain_text`, since they hold users' names for things."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from minbert_fast.course.tasks import Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.report import analysis

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    "sst": "#0072b2",
    "quora": "#d55e00",
    "sts": "#009e73",
    "overall": "#222222",
    "quora ranking": "#e69f00",
    "mlm": "#cc79a7",
}
_GREY = "#aab2bb"
_CURVE_POINTS = 40


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    uri: str


@contextmanager
def plain_text() -> Iterator[None]:
    """No $ starts a formula, and the browser's fonts draw any script."""
    style: Any = {"text.parse_math": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def training_loss(history: dict[str, Any]) -> Plot:
    axes = _over_steps(history, "loss")
    by_task = defaultdict(list)
    for step in history["steps"]:
        if step["loss"] is not None:
            by_task[step["task"]].append((step["step"], step["loss"]))
    for task, points in by_task.items():
        steps, losses = zip(*points, strict=True)
        _line(axes, task, *analysis.smoothed(steps, losses, _CURVE_POINTS))
    return _finish(axes, "Training loss", "Each point is the mean of neighbouring steps.")


def dev_curves(history: dict[str, Any], tasks: Sequence[str], examples: int) -> list[Plot]:
    curve, plots = history["dev_curve"], []
    for what, keys in (
        ("score", {name: name for name in (*tasks, "overall")}),
        ("loss", {name: f"{name}_loss" for name in tasks}),
    ):
        axes = _over_steps(history, what)
        for name, key in keys.items():
            _line(axes, name, [point["step"] for point in curve], [point[key] for point in curve])
        plots.append(_finish(axes, f"Dev {what}", f"On up to {examples:,} dev examples a task."))
    return plots


def label_distribution(task: Task, train: dict[str, list[float]], outcome: Outcome) -> Plot:
    labels = task.labels
    axes = _axes(_shown(labels.column, 40), "share of examples")
    in_train = analysis.label_shares(np.array(train["values"]), np.array(train["counts"]), labels)
    in_dev = analysis.label_shares(outcome.labels, None, labels)
    places = np.arange(len(in_dev))
    axes.bar(places - 0.2, in_train, 0.4, color=_GREY, label="train")
    axes.bar(places + 0.2, in_dev, 0.4, color=_colour(task), label="dev")
    if labels.are_classes:
        names = _class_names(labels)
        axes.set_xticks(places, names, **_slant(names))
    else:
        edges = np.arange(labels.top + 1)
        axes.set_xticks(edges - 0.5, [f"{edge:.3g}" for edge in labels.decode(edges)])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.margins(y=0.2)
    return _finish(axes, "Labels", f"{sum(train['counts']):,} train, {len(outcome):,} dev.")


def confusion_matrix(outcome: Outcome, labels: Labels) -> Plot:
    counts = analysis.confusion(outcome, labels.classes)
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes = _axes("prediction", "label")
    axes.pcolormesh(*[np.arange(labels.classes)] * 2, shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    names = _class_names(labels)
    axes.set_xticks(range(labels.classes), names, **_slant(names))
    axes.set_yticks(range(labels.classes), names)
    axes.invert_yaxis()
    return _finish(axes, "Confusion matrix", "The shade is the share of the row.")


def accuracy_by_class_size(task: Task, train: dict[str, list[float]], outcome: Outcome) -> Plot:
    sizes = np.zeros(task.labels.classes)
    sizes[np.array(train["values"], dtype=np.int64)] = train["counts"]
    axes = _axes("training examples", "accuracy")
    accuracies = analysis.class_accuracy(outcome, task.labels.classes).values
    axes.scatter(sizes, accuracies, s=12, alpha=0.6, color=_colour(task), rasterized=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _finish(axes, "Accuracy by class", "Each point is a class.")


def class_accuracy(task: Task, outcome: Outcome) -> Plot:
    rates = analysis.class_accuracy(outcome, task.labels.classes)
    axes = _rate_bars(task, rates, _class_names(task.labels), "label", "accuracy")
    axes.set_ylim(0, 1.1)
    return _finish(axes, "Accuracy by class", "The number of examples is in brackets.")


def scatter(task: Task, outcome: Outcome) -> Plot:
    axes, labels = _axes("label", "prediction"), task.labels
    axes.plot(*[[labels.low, labels.high]] * 2, color=_GREY)
    points = labels.decode(outcome.labels), labels.decode(outcome.predictions)
    axes.scatter(*points, s=9, alpha=0.4, linewidths=0, color=_colour(task), rasterized=True)
    return _finish(axes, "Predictions against labels", "A perfect model lies on the line.")


def errors_by_overlap(task: Task, pairs: Sequence[Sequence[str]], outcome: Outcome) -> Plot:
    labels, width = task.labels, 100 // analysis.OVERLAP_BANDS
    rates = analysis.errors_by_overlap(pairs, analysis.is_wrong(outcome, labels))
    bands = [f"{low}-{low + width}" for low in range(0, 100, width)]
    axes = _rate_bars(task, rates, bands, "words shared, % of the pair's words", "error rate")
    note = "The number of pairs is in brackets."
    if not labels.are_classes:
        note += f" An error is a miss by more than {analysis.SCORE_TOLERANCE * labels.unit:.3g}."
    return _finish(axes, "Errors by word overlap", note)


def _colour(task: Task) -> str:
    return _COLOURS.get(task.name, _COLOURS["sst"])


def _shown(text: str, width: int) -> str:
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _class_names(labels: Labels) -> list[str]:
    return [_shown(name, 14) for name in labels.names]


def _slant(names: list[str]) -> dict[str, Any]:
    is_crowded = len(names) * max(map(len, names)) > 32
    return {"rotation": 45, "ha": "right", "fontsize": 8} if is_crowded else {}


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.2, 2.9), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _over_steps(history: dict[str, Any], y: str) -> Axes:
    axes = _axes("step", y)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlim(0, history["stage_ends"][-1] * 1.03)
    for end in history["stage_ends"][:-1]:
        axes.axvline(end + 0.5, color=_GREY, linestyle=":")
    return axes


def _line(axes: Axes, name: str, x: Sequence[float], y: Sequence[float]) -> None:
    colour = _COLOURS.get(name)
    axes.plot(x, y, marker="o" if len(x) < 15 else "", markersize=3, color=colour, label=name)


def _rate_bars(task: Task, rates: analysis.Rates, names: list[str], x: str, y: str) -> Axes:
    axes, values = _axes(x, y), rates.values
    ticks = [f"{name}\n({total:,})" for name, total in zip(names, rates.totals, strict=True)]
    bars = axes.bar(range(len(ticks)), np.nan_to_num(values), color=_colour(task))
    axes.set_xticks(range(len(ticks)), ticks, **_slant(names))
    axes.bar_label(bars, ["" if np.isnan(value) else f"{value:.0%}" for value in values])
    axes.set_ylim(0, max(0.1, np.nanmax(values) * 1.15))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes


def _finish(axes: Axes, title: str, note: str) -> Plot:
    figure, svg = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        style = {"frameon": False, "columnspacing": 1, "handlelength": 1.2}
        figure.legend(loc="outside upper center", ncols=4, **style)
    # With no date and a fixed salt, the same run gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "minbert"}):
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return Plot(title, note, f"data:image/svg+xml;base64,{encoded}")
