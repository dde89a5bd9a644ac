"""The plots of classes and scores on a run's page."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from minbert_fast.kinds.charts import GREY, Plot, finish, new_axes, shown
from minbert_fast.kinds.kind import Predictions
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.one_label import analysis
from minbert_fast.kinds.one_label.labels import Labels


def draw(
    labels: Labels, dev: Predictions, train: dict[str, list[float]], colour: str
) -> list[Plot]:
    outcome = dev.outcome
    if labels.classes > analysis.CLASSES_SIDE_BY_SIDE:
        plots = [accuracy_by_class_size(labels, colour, train, outcome)]
    else:
        plots = [label_distribution(labels, colour, train, outcome)]
        if labels.are_classes:
            plots += [confusion_matrix(outcome, labels), class_accuracy(labels, colour, outcome)]
        else:
            plots.append(scatter(labels, colour, outcome))
    if outcome.confidences is not None:
        plots.append(precision_recall(labels, colour, outcome))
    if dev.task.is_pair:
        plots.append(errors_by_overlap(labels, colour, dev.texts, outcome))
    return plots


def label_distribution(
    labels: Labels, colour: str, train: dict[str, list[float]], outcome: Outcome
) -> Plot:
    axes = new_axes(shown(labels.column, 40), "share of examples")
    in_train = analysis.label_shares(np.array(train["values"]), np.array(train["counts"]), labels)
    in_dev = analysis.label_shares(outcome.labels, None, labels)
    places = np.arange(len(in_dev))
    axes.bar(places - 0.2, in_train, 0.4, color=GREY, label="train")
    axes.bar(places + 0.2, in_dev, 0.4, color=colour, label="dev")
    if labels.are_classes:
        names = _class_names(labels)
        axes.set_xticks(places, names, **_slant(names))
    else:
        edges = np.arange(labels.top + 1)
        axes.set_xticks(edges - 0.5, [f"{edge:.3g}" for edge in labels.decode(edges)])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.margins(y=0.2)
    return finish(axes, "Labels", f"{sum(train['counts']):,} train, {len(outcome):,} dev.")


def confusion_matrix(outcome: Outcome, labels: Labels) -> Plot:
    counts = analysis.confusion(outcome, labels.classes)
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes = new_axes("prediction", "label")
    axes.pcolormesh(*[np.arange(labels.classes)] * 2, shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    names = _class_names(labels)
    axes.set_xticks(range(labels.classes), names, **_slant(names))
    axes.set_yticks(range(labels.classes), names)
    axes.invert_yaxis()
    return finish(axes, "Confusion matrix", "The shade is the share of the row.")


def accuracy_by_class_size(
    labels: Labels, colour: str, train: dict[str, list[float]], outcome: Outcome
) -> Plot:
    sizes = np.zeros(labels.classes)
    sizes[np.array(train["values"], dtype=np.int64)] = train["counts"]
    axes = new_axes("training examples", "accuracy")
    accuracies = analysis.class_accuracy(outcome, labels.classes).values
    axes.scatter(sizes, accuracies, s=12, alpha=0.6, color=colour, rasterized=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish(axes, "Accuracy by class", "Each point is a class.")


def class_accuracy(labels: Labels, colour: str, outcome: Outcome) -> Plot:
    rates = analysis.class_accuracy(outcome, labels.classes)
    axes = _rate_bars(colour, rates, _class_names(labels), "label", "accuracy")
    axes.set_ylim(0, 1.1)
    return finish(axes, "Accuracy by class", "The number of examples is in brackets.")


def precision_recall(labels: Labels, colour: str, outcome: Outcome) -> Plot:
    assert outcome.confidences is not None
    axes = new_axes("recall", "precision")
    if labels.classes == 2:
        is_right = outcome.labels == labels.positive
        sought, is_said = int(is_right.sum()), outcome.predictions == labels.positive
        hits = (is_right & is_said).sum()
        axes.plot(
            hits / max(1, sought), hits / max(1, is_said.sum()), "ko", clip_on=False, zorder=3
        )
        axes.axhline(is_right.mean(), color=GREY, linestyle=":")
        name = shown(labels.names[labels.positive], 40)
        note = f'For "{name}", at every threshold. The dot is the model. Chance is dotted.'
    else:
        is_right, sought = outcome.labels == outcome.predictions, len(outcome)
        note = "Over all classes, when only the most confident predictions are kept."
    precision, recall = analysis.precision_recall(is_right, outcome.confidences, sought)
    axes.step([0, *recall], [precision[0], *precision], where="pre", color=colour)
    axes.set(xlim=(0, 1), ylim=(0, 1.03))
    return finish(axes, "Precision and recall", note)


def scatter(labels: Labels, colour: str, outcome: Outcome) -> Plot:
    axes = new_axes("label", "prediction")
    axes.plot(*[[labels.low, labels.high]] * 2, color=GREY)
    points = labels.decode(outcome.labels), labels.decode(outcome.predictions)
    axes.scatter(*points, s=9, alpha=0.4, linewidths=0, color=colour, rasterized=True)
    return finish(axes, "Predictions against labels", "A perfect model lies on the line.")


def errors_by_overlap(
    labels: Labels, colour: str, pairs: Sequence[Sequence[str]], outcome: Outcome
) -> Plot:
    width = 100 // analysis.OVERLAP_BANDS
    rates = analysis.errors_by_overlap(pairs, labels.is_wrong(outcome))
    bands = [f"{low}-{low + width}" for low in range(0, 100, width)]
    axes = _rate_bars(colour, rates, bands, "words shared, % of the pair's words", "error rate")
    note = "The number of pairs is in brackets."
    if not labels.are_classes:
        note += f" An error is a miss by more than {labels.tolerance * labels.unit:.3g}."
    return finish(axes, "Errors by word overlap", note)


def _class_names(labels: Labels) -> list[str]:
    return [shown(name, 14) for name in labels.names]


def _slant(names: list[str]) -> dict[str, Any]:
    is_crowded = len(names) * max(map(len, names)) > 32
    return {"rotation": 45, "ha": "right", "fontsize": 8} if is_crowded else {}


def _rate_bars(colour: str, rates: analysis.Rates, names: list[str], x: str, y: str) -> Axes:
    axes, values = new_axes(x, y), rates.values
    ticks = [f"{name}\n({total:,})" for name, total in zip(names, rates.totals, strict=True)]
    bars = axes.bar(range(len(ticks)), np.nan_to_num(values), color=colour)
    axes.set_xticks(range(len(ticks)), ticks, **_slant(names))
    axes.bar_label(bars, ["" if np.isnan(value) else f"{value:.0%}" for value in values])
    axes.set_ylim(0, max(0.1, np.nanmax(values) * 1.15))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes
