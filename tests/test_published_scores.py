"""The manual's scores are those of the recorded run."""

from minbert_fast.report.run_files import read_metrics
from minbert_fast.report.scores import run_row
from tests.models import ROOT

RECORDED = read_metrics(ROOT / "benchmarks/results/default-recipe")
SCORES = run_row("The default recipe", RECORDED).scores


def written(score):
    return f"{score:.3f}".removeprefix("0")


def test_the_scores_page_gives_its_scores_and_intervals():
    page = (ROOT / "docs/scores.md").read_text()
    cells = [
        f"{written(score)} ({' to '.join(map(written, RECORDED['intervals'][name]))})"
        for name, score in SCORES.items()
    ]
    assert " | ".join(cells) in page


def test_the_readme_gives_its_scores():
    readme = " ".join((ROOT / "README.md").read_text().split())
    *tasks, overall = map(written, SCORES.values())
    assert " / ".join(tasks) in readme and f"{overall} overall" in readme
