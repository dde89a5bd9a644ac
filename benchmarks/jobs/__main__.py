"""Trains both systems on every job, and writes one table. A second call goes on where it ended.

python -m benchmarks.jobs DATA --output runs/jobs
"""

import argparse
import csv
import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.jobs.jobs import JOBS, Job
from benchmarks.jobs.stock import RECIPES
from minbert_fast.report.scores import short_score

_COMMAND = (sys.executable, "-m", "minbert_fast")


def _ours(job: Job, files: list[Path], folder: Path) -> dict[str, Any]:
    flags: dict[str, Any] = {"train": files[0], "dev": files[1], "output": folder}
    flags |= {"kind": job.kind, "model": job.model, "epochs": job.epochs}
    started = time.perf_counter()
    subprocess.run([*_COMMAND, "train", *(f"--{key}={x}" for key, x in flags.items())], check=True)
    seconds = time.perf_counter() - started
    metrics, history = (
        json.loads((folder / f"{x}.json").read_bytes()) for x in ("metrics", "history")
    )
    first = history["dev_curve"][0]
    return {
        "seconds": seconds,
        "scores": metrics["dev"]["task"],
        "interval": metrics["intervals"]["task"],
        "start": None if first["step"] else first["task"],
    }


def _stock(job: Job, files: list[Path], folder: Path) -> dict[str, Any]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(RECIPES[job.kind], job, files, folder).result()
    seconds = time.perf_counter() - started
    scores = subprocess.check_output([*_COMMAND, "evaluate", folder, files[1]])
    return {"seconds": seconds, "scores": json.loads(scores)}


def _result(job: Job, system: str, data: Path, output: Path) -> dict[str, Any]:
    if not (path := output / f"{job.kind}; {system}.json").exists():
        shutil.rmtree(folder := output / job.kind / system, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        files = list(job.files(data, folder.parent))
        path.write_text(json.dumps({"ours": _ours, "stock": _stock}[system](job, files, folder)))
    return json.loads(path.read_bytes())


def _row(job: Job, data: Path, output: Path) -> dict[str, str]:
    ours, stock = (_result(job, system, data, output) for system in ("ours", "stock"))
    name = next(iter(ours["scores"]))
    return {
        "Kind": job.kind,
        "Data": job.data,
        "Model": job.model.partition("/")[2],
        "Epochs": str(job.epochs),
        "Score": name,
        "At our step 0": "" if ours["start"] is None else _short(ours["start"]),
        "Ours": "{} ({} to {})".format(*map(_short, [ours["scores"][name], *ours["interval"]])),
        "Stock": _short(stock["scores"][name]),
        "Seconds": f"{ours['seconds']:.0f} / {stock['seconds']:.0f}",
        "Times faster": f"{stock['seconds'] / ours['seconds']:.1f}",
    }


def _short(score: float) -> str:
    return short_score(score, ".3f" if score <= 1 else ".1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/jobs"))
    parser.add_argument("--kind", action="append", help="Only that job. Repeatable.")
    options = parser.parse_args()
    jobs = [job for job in JOBS if job.kind in (options.kind or [job.kind])]
    rows = [_row(job, options.data, options.output) for job in jobs]
    with (options.output / "jobs.csv").open("w") as file:
        table = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        table.writeheader()
        table.writerows(rows)


if __name__ == "__main__":
    main()
