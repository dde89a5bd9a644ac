"""Writes `report.html`: one file, with no script and nothing to fetch."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds.charts import plain_text
from minbert_fast.kinds.kind import Predictions
from minbert_fast.kinds.structured import Structured
from minbert_fast.report import plots, run_files
from minbert_fast.report.scores import all_scores, constant_row, published_rows, run_row

_ERRORS_SHOWN = 10


def write_page(folder: Path) -> None:
    """Draws the page from the other files of the run in `folder`."""
    metrics, history = run_files.read_metrics(folder), run_files.read_history(folder)
    predictions, settings = run_files.read_predictions(folder), metrics["settings"]
    rows = [run_row("This run", metrics), constant_row(metrics)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The reports' scores stand beside a run of their tasks alone.
    is_comparable = all(
        name in BUILT_IN and each.task.metric.name == BUILT_IN[name].metric.name
        for name, each in predictions.items()
    )
    tasks = BUILT_IN.values() if is_comparable else [each.task for each in predictions.values()]
    with plain_text():
        curves = [
            plots.training_loss(history),
            *plots.dev_curves(history, list(predictions), settings["curve_examples"]),
        ]
        sections = [
            _task_section(each, history["train_labels"][name])
            | {"scores": all_scores(metrics, name)}
            for name, each in predictions.items()
        ]
    page = environment.get_template("page.html").render(
        name=folder.resolve().name,
        model=settings["model"],
        train=metrics["train"],
        duration=timedelta(seconds=round(metrics["train"]["seconds"])),
        notes=history["notes"],
        columns={task.name: f"{task.name} {task.metric.name}" for task in tasks},
        rows=rows + published_rows(settings["reported"]) if is_comparable else rows,
        is_comparable=is_comparable,
        curves=curves,
        has_stages=len(history["stage_ends"]) > 1,
        tasks=sections,
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _task_section(dev: Predictions, tally: Any) -> dict[str, Any]:
    task, kind = dev.task, dev.task.kind
    worst = dev.outcome.take(rows := kind.worst_errors(dev.outcome, _ERRORS_SHOWN))
    columns = kind.decode(worst.labels), kind.decode(worst.predictions), worst.losses
    errors = [
        kind.error(dev.texts[row], label, prediction)._asdict() | {"loss": f"{loss:.2f}"}
        for row, label, prediction, loss in zip(rows, *columns, strict=True)
    ]
    figures = kind.plots(dev, tally, plots.colour(task.name))
    return {
        "name": task.name,
        "label": kind.summary if isinstance(kind, Structured) else kind.column,
        "has_long_labels": isinstance(kind, Structured),
        "plots": figures,
        "table": kind.table(dev.outcome),
        "errors": errors,
    }
