"""Writes `report.html`: one file, with no script and nothing to fetch."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.report import analysis, plots, run_files
from minbert_fast.report.scores import published_rows, run_row

_ERRORS_SHOWN = 10
_CLASSES_DRAWN = 10  # More would not be legible side by side.


def write_page(folder: Path) -> None:
    """Draws the page from the other files of the run in `folder`."""
    metrics, history = run_files.read_metrics(folder), run_files.read_history(folder)
    predictions, settings = run_files.read_predictions(folder), metrics["settings"]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The reports' scores stand beside a run of their tasks alone.
    is_comparable = predictions.keys() <= BUILT_IN.keys()
    tasks = BUILT_IN.values() if is_comparable else [each.task for each in predictions.values()]
    with plots.plain_text():
        curves = [
            plots.training_loss(history),
            *plots.dev_curves(history, list(predictions), settings["curve_examples"]),
        ]
        sections = [
            _task_section(each, history["train_labels"][name]) for name, each in predictions.items()
        ]
    page = environment.get_template("page.html").render(
        name=folder.resolve().name,
        model=settings["model"],
        train=metrics["train"],
        duration=timedelta(seconds=round(metrics["train"]["seconds"])),
        notes=history["notes"],
        columns={task.name: f"{task.name} {task.metric}" for task in tasks},
        rows=[run_row("This run", metrics), *published_rows(settings["reported"]) * is_comparable],
        curves=curves,
        has_stages=len(history["stage_ends"]) > 1,
        tasks=sections,
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _task_section(
    predictions: run_files.Predictions, train_labels: dict[str, list[float]]
) -> dict[str, Any]:
    task, outcome, texts = predictions.task, predictions.outcome, predictions.texts
    labels = task.labels
    if labels.classes > _CLASSES_DRAWN:
        figures = [plots.accuracy_by_class_size(task, train_labels, outcome)]
    else:
        figures = [plots.label_distribution(task, train_labels, outcome)]
        if labels.are_classes:
            figures += [
                plots.confusion_matrix(outcome, labels),
                plots.class_accuracy(task, outcome),
            ]
        else:
            figures.append(plots.scatter(task, outcome))
    if task.is_pair:
        figures.append(plots.errors_by_overlap(task, texts, outcome))

    def spell(target: float) -> str:
        (value,) = labels.decode(np.array([target]))
        return str(value) if labels.are_classes else f"{value:.4g}"

    errors = [
        {
            "texts": texts[row],
            "label": spell(outcome.labels[row]),
            "prediction": spell(outcome.predictions[row]),
            "loss": f"{outcome.losses[row]:.2f}",
        }
        for row in analysis.worst_errors(outcome, labels, _ERRORS_SHOWN)
    ]
    return {"name": task.name, "label": labels.column, "plots": figures, "errors": errors}
