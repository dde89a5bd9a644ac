"""The files of a finished run, from which its page is drawn."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.errors import InputError
from minbert_fast.kinds import read_task
from minbert_fast.kinds.kind import Predictions, Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.storing import as_json

_METRICS, _HISTORY, _PREDICTIONS = "metrics.json", "history.json", "dev-predictions.jsonl"
_OUTCOME_KEYS = ("label", "prediction", "loss", "confidence")  # A kind may have no confidence.


def write_run(
    folder: Path,
    metrics: dict[str, Any],
    history: dict[str, Any],
    predictions: Mapping[str, Predictions],
) -> None:
    with (folder / _PREDICTIONS).open("w", encoding="utf-8") as file:
        for task, each in predictions.items():
            outcome, decode = each.outcome, each.task.kind.decode
            columns = [*map(decode, outcome.columns[:2]), *outcome.columns[2:]]
            for texts, *values in zip(each.texts, *(c.tolist() for c in columns), strict=True):
                row = {
                    "task": task,
                    "texts": list(map(str, texts)),
                    **dict(zip(_OUTCOME_KEYS, values, strict=False)),
                }
                file.write(as_json(row) + "\n")
    (folder / _HISTORY).write_text(as_json(history) + "\n")
    (folder / _METRICS).write_text(as_json(metrics, indent=2) + "\n")


def read_metrics(run: Path) -> dict[str, Any]:
    """`run` is a run's folder, or its metrics file."""
    path = run / _METRICS if run.is_dir() else run
    if not path.is_file():
        raise InputError(f"{path}: no such file; only a finished run has metrics")
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not (
        isinstance(metrics, dict)
        and all(isinstance(metrics.get(key), dict) for key in ("dev", "intervals", "train"))
    ):
        raise InputError(f"{path} is not a run's {_METRICS}")
    return metrics


def read_history(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _HISTORY).read_bytes())


def read_predictions(folder: Path) -> dict[str, Predictions]:
    by_task: dict[str, list[dict[str, Any]]] = {}
    for line in (folder / _PREDICTIONS).read_bytes().splitlines():
        row = json.loads(line)
        by_task.setdefault(row["task"], []).append(row)
    tasks = map(read_task, read_history(folder)["tasks"])
    return {task.name: _predictions(task, by_task[task.name]) for task in tasks}


def _predictions(task: Task, rows: list[dict[str, Any]]) -> Predictions:
    keys = filter(rows[0].__contains__, _OUTCOME_KEYS)
    labels, predictions, *others = ([row[key] for row in rows] for key in keys)
    encode = task.kind.encode
    outcome = Outcome(task.metric, encode(labels), encode(predictions), *map(np.array, others))
    return Predictions(task, [row["texts"] for row in rows], outcome)
