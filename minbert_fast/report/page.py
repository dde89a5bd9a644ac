"""Writes `report.html`: one file, with no script and nothing to fetch."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from minbert_fast.report import analysis, plots, run_files
from minbert_fast.report.scores import published_rows, run_row
from minbert_fast.tasks.builtin import TASKS

_ERRORS_SHOWN = 10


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
    page = environment.get_template("page.html").render(
        name=folder.resolve().name,
        model=settings["model"],
        train=metrics["train"],
        duration=timedelta(seconds=round(metrics["train"]["seconds"])),
        notes=history["notes"],
        columns={task.name: f"{task.name} {task.metric}" for task in TASKS.values()},
        rows=[run_row("This run", metrics), *published_rows(settings["reported"])],
        curves=[
            plots.training_loss(history),
            *plots.dev_curves(history, list(predictions), settings["curve_examples"]),
        ],
        has_stages=len(history["stage_ends"]) > 1,
        tasks=[
            _task_section(task, each, history["train_labels"][task])
            for task, each in predictions.items()
        ],
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _task_section(
    task: str, predictions: run_files.Predictions, train_labels: dict[str, list[float]]
) -> dict[str, Any]:
    labels, outcome, texts = TASKS[task].labels, predictions.outcome, predictions.texts
    figures = [plots.label_distribution(task, train_labels, outcome)]
    if labels.are_classes:
        figures += [plots.confusion_matrix(outcome, labels), plots.class_accuracy(task, outcome)]
    else:
        figures.append(plots.scatter(task, outcome))
    if len(TASKS[task].text_columns) == 2:
        figures.append(plots.errors_by_overlap(task, texts, outcome))
    digits = 0 if labels.are_classes else 2
    errors = [
        {
            "texts": texts[row],
            "label": f"{outcome.labels[row]:.{digits}f}",
            "prediction": f"{outcome.predictions[row]:.{digits}f}",
            "loss": f"{outcome.losses[row]:.2f}",
        }
        for row in analysis.worst_errors(outcome, labels, _ERRORS_SHOWN)
    ]
    return {"name": task, "label": labels.column, "plots": figures, "errors": errors}
