"""Trains every system on every job, and writes one table. A second call goes on where it ended.

python -m benchmarks.own_files DATA --output runs/own-files
"""

import argparse
import csv
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.own_files.jobs import JOBS, Job
from benchmarks.own_files.systems import SYSTEMS, attempt
from minbert_fast.kinds import metrics
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.report.scores import short_score


def _result(job: Job, system: str, data: Path, output: Path) -> dict[str, Any]:
    if not (path := output / f"{job.name}; {system}.json").exists():
        # A new process each, so that every system pays for its imports.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            path.write_text(json.dumps(pool.submit(attempt, job, system, data).result()))
    return json.loads(path.read_bytes())


def _row(job: Job, data: Path, output: Path) -> dict[str, str]:
    labels = job.split(data)[1].label
    kind = Classes("label", tuple(map(str, sorted({*labels}))))
    metric = next(each for each in kind.metrics if each.name == job.metric)
    row, outcomes, seconds = {"Job": job.name, "Score": job.metric}, {}, {}
    for system in SYSTEMS:
        if system == "SetFit" and not job.is_few_shot:
            row[system] = ""
            continue
        result = _result(job, system, data, output)
        columns = kind.encode(labels), kind.encode(result["predictions"]), np.zeros(len(labels))
        outcomes[system], seconds[system] = metrics.Outcome(metric, *columns), result["seconds"]
        row[system] = f"{short_score(metric(outcomes[system]))} in {seconds[system]:.0f} s"
    ours, frozen = outcomes["Ours"], outcomes["Frozen"]
    low, high = metrics.gain_intervals({"": ours}, {"": frozen})[""]
    gains = (short_score(x, "+.3f") for x in (metric(ours) - metric(frozen), low, high))
    row["Ours less frozen"] = "{} ({} to {})".format(*gains)
    goal = metric(outcomes["Trainer"])
    reaching = [seconds[x] for x in SYSTEMS if x.startswith("Ours") and metric(outcomes[x]) >= goal]
    share = f"{min(reaching) / seconds['Trainer']:.0%}" if reaching else "not reached"
    return row | {"Time to Trainer's score": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that docs/scores.md describes.")
    parser.add_argument("--output", type=Path, default=Path("runs/own-files"))
    parser.add_argument("--only", default="", help="Jobs whose names hold this.")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = [_row(job, options.data, options.output) for job in JOBS if options.only in job.name]
    if not rows:
        parser.error(f"no job's name holds {options.only}")
    with (table := options.output / "own-files.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(table.read_text(), end="")


if __name__ == "__main__":
    main()
