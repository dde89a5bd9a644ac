"""What a finished run of the three built-in tasks shows beyond its scores. Prints CSV.

python benchmarks/scores.py curve RUN
python benchmarks/scores.py variants RUN
"""

import csv
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file, save_file
from typer import Argument

from minbert_fast import Predictor
from minbert_fast.kinds import metrics
from minbert_fast.kinds.kind import Predictions
from minbert_fast.model.files import HEADS_FILE
from minbert_fast.report.run_files import read_history, read_metrics, read_predictions
from minbert_fast.report.scores import short_score

_COLUMNS = {"sst": "SST", "quora": "Quora", "sts": "STS", "overall": "Overall"}
_FILES = {"bert.": "model.safetensors", "heads.": HEADS_FILE}  # By the names in a checkpoint.

app = typer.Typer(add_completion=False)
_Run = Annotated[Path, Argument(exists=True, help="The run's folder.")]


@app.command()
def curve(run: _Run) -> None:
    """The dev curve, with the minutes that the tokens so far take at the run's mean rate."""
    history, rate = read_history(run), read_metrics(run)["train"]["tokens_per_second"]
    tokens = [0, *accumulate(step["tokens"] for step in history["steps"])]
    _print(["Step", "Minutes of training", *_COLUMNS.values()])
    for point in history["dev_curve"]:
        minutes = tokens[point["step"]] / rate / 60
        _print([point["step"], f"{minutes:.0f}", *(short_score(point[name]) for name in _COLUMNS)])


@app.command()
def variants(run: _Run) -> None:
    """What two other ways to predict gain over the run's model, with paired 95% intervals."""
    dev, precision = read_predictions(run), read_metrics(run)["train"]["precision"]
    own = {task: each.outcome for task, each in dev.items()}
    _print(["Gain from", *_COLUMNS.values()])

    model = Predictor(run / "model", precision=precision)
    both = own | {task: _in_both_orders(model, dev[task]) for task in ("quora", "sts")}
    _print(["Predicting each pair in both orders", *_gains(both, own)])

    checkpoints = sorted(run.glob("checkpoints/step-*"))
    with tempfile.TemporaryDirectory() as folder:
        _write_mean(run / "model", checkpoints, Path(folder))
        model = Predictor(folder, precision=precision)
        averaged = {
            task: replace(each.outcome, predictions=model.predict(_examples(each), task))
            for task, each in dev.items()
        }
    _print([f"The mean of the last {len(checkpoints)} checkpoints", *_gains(averaged, own)])


def _in_both_orders(model: Predictor, dev: Predictions) -> metrics.Outcome:
    task, own = dev.task.name, dev.outcome
    exchanged = [(second, first) for first, second in dev.texts]
    if own.confidences is None:
        return replace(own, predictions=(own.predictions + model.predict(exchanged, task)) / 2)
    mean = (own.confidences + model.probabilities(exchanged, task)[:, 1]) / 2
    return replace(own, predictions=(mean > 0.5).astype(np.int64))


def _examples(dev: Predictions) -> list:
    return list(dev.texts) if dev.task.is_pair else [text for (text,) in dev.texts]


def _write_mean(model: Path, checkpoints: list[Path], folder: Path) -> None:
    shutil.copytree(model, folder, dirs_exist_ok=True)
    saved = [load_file(checkpoint / "weights.safetensors") for checkpoint in checkpoints]
    for prefix, file in _FILES.items():
        names = load_file(model / file)
        mean = {name: torch.stack([x[prefix + name] for x in saved]).mean(0) for name in names}
        save_file(mean, folder / file, metadata={"format": "pt"})


def _gains(variant: metrics.Outcomes, own: metrics.Outcomes) -> list[str]:
    after, before = metrics.scores(variant), metrics.scores(own)
    intervals = metrics.gain_intervals(variant, own)
    gains = ((after[name] - before[name], *intervals[name]) for name in _COLUMNS)
    return [
        "{} ({} to {})".format(*(short_score(x, "+.3f") for x in each)) if any(each) else ""
        for each in gains
    ]


def _print(row: Iterable[object]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(row)
    sys.stdout.flush()


if __name__ == "__main__":
    app()
