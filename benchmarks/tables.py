"""Draws the docs' tables of figures from the files in benchmarks/results/.

python benchmarks/tables.py
"""

import csv
import json
import re
from pathlib import Path
from statistics import median
from typing import Any

from minbert_fast.course.published import BEST_PUBLISHED
from minbert_fast.report.run_files import read_metrics
from minbert_fast.report.scores import ScoreRow, reported_row, run_row, short_score

_ROOT = Path(__file__).parents[1]
_RESULTS = _ROOT / "benchmarks" / "results"
# A page asks for a table with a comment that names its files. The table follows on the next line.
_PLACE = re.compile(r"(<!-- table: (.*?) -->\n)(?:\|.*\n)*")
_RECIPES = {
    "best-recipe": "`best.json`: ModernBERT-base",
    "best-recipe-seed-1": "`best.json`, with seed 1",
    "roberta-recipe": "`roberta.json`: roberta-base",
    "default-recipe": "`ds.json`: bert-base",
}
_OTHER_SYSTEMS = {"Somerville, Pritsky and Huynh": {"sst": 0.524, "quora": 0.882, "sts": 0.876}}

Rows = list[list[str]]


def pages() -> dict[Path, str]:
    """Each as it should be."""
    return {
        page: _PLACE.sub(lambda found: found[1] + _table(found[2].split()), page.read_text())
        for page in (_ROOT / "docs").glob("*.md")
    }


def _table(names: list[str]) -> str:
    folders = [Path(name).parent.name for name in names]
    if all(name.endswith("/metrics.json") for name in names):
        parts = [_scores(_recipes(folders) if folders[0] in _RECIPES else _systems(folders))]
    elif len(set(folders)) > 1:
        raise ValueError(f"a table of speeds comes from one machine; got {names}")
    else:
        parts = [_rows(_RESULTS / name) for name in names]
    header, body = parts[0][0], [row for part in parts for row in part[1:]]
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *body))
    return "".join([first, "|---" * len(header), "|\n", *others])


def _rows(path: Path) -> Rows:
    if path.suffix == ".csv":
        return list(csv.reader(path.read_text().splitlines()))
    content = json.loads(path.read_bytes())
    duels = [_comparison(x, bool(content["hardware"].get("gpu"))) for x in content["comparisons"]]
    return [list(duels[0]), *(list(duel.values()) for duel in duels)]


def _comparison(duel: dict[str, Any], on_gpu: bool) -> dict[str, str]:
    sides, ratios = (duel["ours"], duel["theirs"]), duel["ratios"]
    seconds = [median(side["seconds"]) for side in sides]
    cells = {"Case": duel["case"], "Peer": duel["peer"]}
    if duel["tokens"]:
        cells["Tokens a second"] = " / ".join(f"{duel['tokens'] / x:,.0f}" for x in seconds)
    else:
        cells["ms"] = " / ".join(f"{1000 * x:.{3 if on_gpu else 2}f}" for x in seconds)
    cells["Times faster"] = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    # A GPU's tables mix cases with and without one.
    if not on_gpu and (ceiling := duel["ceiling_seconds"].get("arithmetic")):
        cells["Our share of the peak"] = f"{median(ceiling) / seconds[0]:.0%}"
    if duel["tokens"]:
        cells["Peak GiB"] = " / ".join(f"{side['peak_gib']:.2f}" for side in sides)
    return cells


def _recipes(folders: list[str]) -> list[ScoreRow]:
    ours = (run_row(_RECIPES[folder], read_metrics(_RESULTS / folder)) for folder in folders)
    return [*ours, *(reported_row(*each) for each in (BEST_PUBLISHED | _OTHER_SYSTEMS).items())]


def _systems(folders: list[str]) -> list[ScoreRow]:
    """Each folder is named for one of the reports' systems."""
    rows = []
    for name in folders:
        results = read_metrics(_RESULTS / name)
        rows.append(run_row(f"`{name}`, here", results))
        rows.append(reported_row(f"`{name}`, as reported", results["settings"]["reported"]))
    return rows


def _scores(rows: list[ScoreRow]) -> Rows:
    def cell(row: ScoreRow, name: str) -> str:
        interval = " to ".join(map(short_score, row.intervals.get(name, ())))
        score = short_score(row.scores[name])
        return f"{score} ({interval})" if interval else score

    return [
        ["System", "SST", "Quora", "STS", "Overall"],
        *([row.title, *(cell(row, name) for name in row.scores)] for row in rows),
    ]


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
