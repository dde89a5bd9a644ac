"""The manual's figures are those of the result files."""

import runpy

import pytest

from minbert_fast.report.run_files import read_metrics
from minbert_fast.report.scores import run_row
from tests.models import ROOT

TABLES = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
RESULTS = ROOT / "benchmarks" / "results"


def test_the_tables_are_drawn_from_their_files():
    stale = [page.name for page, text in TABLES["pages"]().items() if text != page.read_text()]
    assert stale == [], "run python benchmarks/tables.py"


def test_each_file_is_shown_once():
    manual = "".join(TABLES["pages"]().values())
    for path in RESULTS.glob("*/*"):
        assert manual.count(f" {path.relative_to(RESULTS)} ") == 1, path


@pytest.mark.parametrize("recipe", ["best-recipe", "default-recipe"])
def test_the_readme_gives_the_recorded_scores(recipe):
    readme = " ".join((ROOT / "README.md").read_text().split())
    scores = run_row("", read_metrics(RESULTS / recipe)).scores
    *tasks, overall = map(TABLES["short_score"], scores.values())
    assert " / ".join(tasks) in readme and f"{overall} overall" in readme
