"""Finished runs as one text table, a line each, so that fourteen fit as well as two."""

from collections.abc import Sequence
from pathlib import Path

from minbert_fast.errors import InputError
from minbert_fast.report.run_files import read_metrics
from minbert_fast.report.scores import reported_row, run_row, task_names


def compare_runs(runs: Sequence[Path]) -> str:
    results = [read_metrics(run) for run in runs]
    tasks = list(dict.fromkeys(name for metrics in results for name in task_names(metrics)))
    columns = [*tasks, "overall"]
    lines = [["run", *columns, "reported", "steps", "tokens", "tokens/s"]]
    dev_sizes = set()
    for run, metrics in zip(runs, results, strict=True):
        try:
            row, train = run_row(str(run), metrics), metrics["train"]
            scores = [f"{row.score(name)} {row.interval(name)}".strip() for name in columns]
            reported = metrics["settings"]["reported"]
            published = reported_row("", reported).score("overall") if reported else "-"
            work = [f"{train[key]:,.0f}" for key in ("steps", "tokens", "tokens_per_second")]
            dev_sizes.add(tuple(metrics["dev"].get(task, {}).get("examples") for task in tasks))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{run}: its metrics are incomplete ({error!r})") from None
        lines.append([row.title, *scores, published, *work])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    table += ["", "Brackets: 95% bootstrap intervals. reported: the published overall score."]
    if len(dev_sizes) > 1:
        table.append("These runs were scored on different dev examples.")
    return "\n".join(table)
