"""Trains the reports' systems and our recipe at one budget, and prints Markdown tables.

python benchmarks/reports.py --data DIR

The output folder gets the same tables as scores.csv and claims.csv.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Option

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds import metrics
from minbert_fast.report.run_files import read_metrics, read_predictions
from minbert_fast.report.scores import ScoreRow, reported_row, run_row, without_leading_zeros

_CONFIGS = Path(__file__).parents[1] / "configs"
SYSTEMS = {path.stem: path for path in sorted(_CONFIGS.glob("reports/*.json"))}
SYSTEMS["ours"] = _CONFIGS / "ds.json"
# What the reports conclude: on that score, the first system beats the second.
CLAIMS = (
    ("Added layers help", "overall", "pavel-layers", "pavel-baseline"),
    ("MNRL helps cross-encoders", "overall", "pavel-layers-mnrl", "pavel-layers"),
    ("SBERT beats cross-encoders", "overall", "pavel-sbert", "pavel-layers-mnrl"),
    ("Cross-encoding suits Quora", "quora", "pavel-cross-mnrl", "pavel-sbert-mnrl"),
    ("Bi-encoding suits STS", "sts", "pavel-sbert-mnrl", "pavel-cross-mnrl"),
    ("Mixing the two beats SBERT", "overall", "pavel-mixed", "pavel-sbert"),
    ("MNRL hurts the mix", "overall", "pavel-mixed", "pavel-mixed-mnrl"),
    ("Ordinal log-loss helps SST", "sst", "pavel-mixed-ordinal", "pavel-mixed"),
    ("Mean pooling and new heads help", "overall", "wu-heads", "wu-baseline"),
    ("Training on Quora lifts STS", "sts", "wu-quora-only", "wu-heads"),
    ("Three stages beat Quora alone", "overall", "wu-three-stages", "wu-quora-only"),
    ("Regularisation helps", "overall", "wu-three-stages-regularised", "wu-three-stages"),
)

Rows = list[list[str]]


def main(
    data: Annotated[Path, Option(metavar="DIR", exists=True, help="SST-5, Quora and STS.")],
    output: Annotated[
        Path, Option(metavar="DIR", help="Runs that have finished there are not repeated.")
    ] = Path("runs/reports"),
    model: str = "google-bert/bert-base-uncased",
    layers: Annotated[int, Option(help="Keeps the first so many. bert-base has 12.")] = 4,
    tokens: Annotated[int, Option(help="That each system trains on.")] = 150_000,
    quora_dev: Annotated[int, Option(help="The first so many dev pairs are scored.")] = 2000,
    seed: int = 0,
    jobs: Annotated[int, Option(min=1, help="Runs at a time. They divide the cores.")] = 1,
    precision: Annotated[str, Option(help="With auto, each system has its own trial.")] = "auto",
    only: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Such as 'wu-*'. Repeatable.")
    ] = None,
) -> None:
    """Train the reports' systems and our recipe at one budget, and print Markdown tables."""
    budget = {
        "data": str(data.resolve()),
        "model": model,
        "layers": layers,
        "max_tokens": tokens,
        "tasks.quora.max_dev_examples": quora_dev,
        "seed": seed,
        "precision": precision,
        "eval_every": 0,  # So that every system ends with its last weights.
        "keep_checkpoints": 1,
    }
    names = [name for name in SYSTEMS if any(fnmatchcase(name, x) for x in only or ["*"])]
    if not names:
        sys.exit(f"error: --only matches none of {', '.join(SYSTEMS)}")
    _record_budget(output, budget)
    with ThreadPoolExecutor(jobs) as pool:
        for failure in pool.map(partial(_train, output, budget, jobs), names):
            if failure:
                pool.shutdown(cancel_futures=True)
                sys.exit(f"error: {failure}")
    tables = {"scores": _score_rows(output, names), "claims": _claim_rows(output, names)}
    for name, rows in tables.items():
        _write_csv(output / f"{name}.csv", rows)
    print(*map(_markdown, tables.values()), sep="\n\n")


def _score_rows(output: Path, systems: list[str]) -> Rows:
    rows = [["System", "Tokens", "SST / Quora / STS", "Overall", "Reported", "Reported overall"]]
    for name in systems:
        results = read_metrics(output / name)
        ours, reported = run_row(name, results), results["settings"]["reported"]
        theirs = reported_row(name, reported) if reported else ScoreRow(name, {})
        rows.append(
            [
                name,
                f"{results['train']['tokens']:,}",
                _by_task(ours),
                f"{ours.score('overall')} {ours.interval('overall')}",
                _by_task(theirs),
                theirs.score("overall"),
            ]
        )
    return rows


def _claim_rows(output: Path, systems: list[str]) -> Rows:
    rows = [["Conclusion", "Compared", "Score", "Reported gain", "Gain (95% interval)", "Here it"]]
    for claim, score, *names in CLAIMS:
        if not {*names} <= {*systems}:
            continue
        better, worse = (_outcomes(output / name) for name in names)
        gain = metrics.scores(better)[score] - metrics.scores(worse)[score]
        low, high = metrics.gain_intervals(better, worse)[score]
        reported = (read_metrics(output / name)["settings"]["reported"] for name in names)
        ahead, behind = (reported_row("", each).scores[score] for each in reported)
        rows.append(
            [
                claim,
                " over ".join(names),
                score,
                f"{ahead - behind:+.3f}",
                f"{gain:+.3f} ({low:+.3f} to {high:+.3f})",
                "holds" if low > 0 else "fails" if high < 0 else "is within noise",
            ]
        )
    return rows


def _record_budget(output: Path, budget: dict[str, Any]) -> None:
    """A table never mixes budgets."""
    output.mkdir(parents=True, exist_ok=True)
    path = output / "budget.json"
    if any(output.glob("*/checkpoints")) and path.exists():
        # An earlier release had no --precision, and its budget has a key that today's lacks.
        for key, value in ({"precision": "auto"} | json.loads(path.read_bytes())).items():
            if budget.get(key, value) != value:
                sys.exit(f"error: the runs in {output} have {key} {value}; choose another --output")
    path.write_text(json.dumps(budget))


def _train(output: Path, budget: dict[str, Any], jobs: int, name: str) -> str | None:
    """What went wrong, if anything."""
    run, log = output / name, output / f"{name}.log"
    if (run / "metrics.json").exists():
        return None
    # One write, so that two jobs' lines do not mix.
    sys.stderr.write(f"Training {name}; its progress is in {log}\n")
    command = [sys.executable, "-m", "minbert_fast", "train", "--resume", f"--output={run}"]
    command += [f"--config={SYSTEMS[name]}"]
    command += [f"--set=minbert.{key}={json.dumps(value)}" for key, value in budget.items()]
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}
    with log.open("wb") as file:
        done = subprocess.run(
            command, env={**(threads if jobs > 1 else {}), **os.environ}, stdout=file, stderr=file
        )
    if not done.returncode:
        for checkpoint in run.glob("checkpoints/step-*"):  # Fifteen would take over 20 GB.
            shutil.rmtree(checkpoint)
        return None
    last_line = "".join(log.read_text(errors="replace").splitlines()[-1:])
    return f"{name} ended with status {done.returncode}: {last_line.removeprefix('error: ')}"


def _outcomes(run: Path) -> metrics.Outcomes:
    return {task: each.outcome for task, each in read_predictions(run).items()}


def _by_task(row: ScoreRow) -> str:
    return " / ".join(map(row.score, BUILT_IN))


def _write_csv(path: Path, rows: Rows) -> None:
    """With scores as the docs write them."""
    short = (map(without_leading_zeros, row) for row in rows)
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(short)


def _markdown(rows: Rows) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


if __name__ == "__main__":
    typer.run(main)
