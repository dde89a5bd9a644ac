"""Whether int8 gives floating point's results, on published weights and real data. Prints CSV.

python benchmarks/int8.py gradients --data DIR
python benchmarks/int8.py scores --data DIR
"""

import csv
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer
from typer import Option

from minbert_fast import accelerate, train
from minbert_fast.course.tasks import BUILT_IN, course_file
from minbert_fast.inference.commands import export
from minbert_fast.report.run_files import read_metrics
from minbert_fast.report.scores import short_score
from minbert_fast.settings.default_recipe import RECIPES

_BERT = "google-bert/bert-base-uncased"
_ENCODERS = (
    _BERT,
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
)
_BATCH_SIZE = 32
_SEEDS = (0, 1, 2)
_TASKS = {"sts": "pearson", "sst": "accuracy"}

app = typer.Typer(add_completion=False)
_Data = Annotated[Path, Option(metavar="DIR", exists=True, help="SST-5, Quora and STS.")]


@app.command()
def gradients(
    data: _Data,
    batches: int = 10,
    model: Annotated[list[str] | None, Option(help="Repeatable. Default: seven.")] = None,
) -> None:
    """The error of int8's gradient against fp32's, on batches of SST with the same dropout."""
    rows, table = _read(data, "sst", "train"), csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Model", "Median", "Least", "Most"])
    for name in model or _ENCODERS:
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=5)
        errors = []
        for start in range(0, batches * _BATCH_SIZE, _BATCH_SIZE):
            batch = rows[start : start + _BATCH_SIZE]
            inputs = _tokenised(tokenizer, "sst", batch) | {"labels": _labels("sst", batch).long()}
            exact, ours = (_gradient(stock, inputs, each, start) for each in ("auto", "int8"))
            errors.append(float(ours.sub_(exact).norm() / exact.norm()))
        figures = median(errors), min(errors), max(errors)
        table.writerow([name.partition("/")[2], *(f"{x:.1%}" for x in figures)])


@app.command()
def scores(
    data: _Data,
    output: Annotated[
        Path, Option(metavar="DIR", help="Runs that have finished there are not repeated.")
    ] = Path("runs/int8"),
    model: str = _BERT,
    steps: Annotated[int | None, Option(help="Default: one epoch.")] = None,
) -> None:
    """Dev scores of three seeds, trained in fp32 and in int8. Each core takes a run at a time."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context, torch.set_num_threads, (1,)) as pool:
        runs = {
            key: pool.submit(_score, data, output, model, steps, *key)
            for key in product(("fp32", "int8"), _TASKS, _SEEDS)
        }
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Task", "Trained in", "Scored by", *(f"Seed {x}" for x in _SEEDS), "Mean"])
    for task, precision in product(_TASKS, ("fp32", "int8")):
        results = [runs[precision, task, seed].result() for seed in _SEEDS]
        for scorer in results[0]:
            values = [result[scorer] for result in results]
            cells = map(short_score, (*values, mean(values)))
            table.writerow([task.upper(), precision, scorer, *cells])


def _gradient(model: Any, inputs: dict[str, Any], precision: str, seed: int) -> torch.Tensor:
    accelerate(model.train(), precision=precision)
    torch.manual_seed(seed)
    found = torch.autograd.grad(model(**inputs).loss, list(model.parameters()))
    return torch.cat([each.flatten() for each in found]).double()


def _score(
    data: Path, output: Path, model: str, steps: int | None, precision: str, task: str, seed: int
) -> dict[str, float]:
    run = output / f"{Path(model).name}-{steps or 'all'}-{task}-{precision}-{seed}"
    if not (run / "metrics.json").exists():
        # With no dev curve, every run ends with its last weights.
        own: dict[str, Any] = {"seed": seed, "eval_every": 0, "checkpoint_every": 0}
        own |= {f"tasks.{other}": None for other in BUILT_IN if other != task}
        own = RECIPES[2] | {"recipe": "fixed"} | own  # That of configs/ds.json.
        settings = {f"minbert.{key}": value for key, value in own.items()}
        options: dict[str, Any] = {"model": model, "max_steps": steps, "precision": precision}
        train(data, output=run, resume=True, settings=settings, **options)
    found = {"The run": read_metrics(run)["dev"][task][_TASKS[task]]}
    if precision == "int8":
        found["Stock, in fp32"] = _stock_score(run, task, _read(data, task, "dev"))
    return found


@torch.no_grad()
def _stock_score(run: Path, task: str, rows: list[dict[str, str]]) -> float:
    if not (folder := run / "export").exists():
        export(run / "model", task, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = sorted(rows, key=lambda row: len("".join(row.values())))
    batches = (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE))
    outputs = torch.cat([model(**_tokenised(tokenizer, task, batch)).logits for batch in batches])
    if task == "sts":
        return float(np.corrcoef(outputs[:, 0], _labels(task, rows))[0, 1])
    return float((outputs.argmax(1) == _labels(task, rows)).float().mean())


def _read(data: Path, task: str, split: str) -> list[dict[str, str]]:
    with (data / course_file(task, split)).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def _tokenised(tokenizer: Any, task: str, rows: list[dict[str, str]]) -> dict[str, Any]:
    sides = ([row[column] for row in rows] for column in BUILT_IN[task].text_columns)
    return dict(tokenizer(*sides, padding=True, return_tensors="pt"))


def _labels(task: str, rows: list[dict[str, str]]) -> torch.Tensor:
    return torch.tensor(
        [float(row["similarity" if task == "sts" else "sentiment"]) for row in rows]
    )


if __name__ == "__main__":
    app()
