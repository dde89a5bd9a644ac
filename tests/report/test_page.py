import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from minbert_fast.cli import app
from minbert_fast.course.tasks import BUILT_IN, course_file
from tests.models import ROOT
from tests.training.jobs import Run

MARKUP = "</td><script>alert(1)</script> <img src=x> &amp; {{ 7 * 7 }} $\\oops$ 日本"


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((run.output / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


@pytest.fixture(scope="module")
def run(tiny_bert, tmp_path_factory):
    """Each text appears under both extreme labels, so it must be among the errors."""
    folder = tmp_path_factory.mktemp("report")
    for task in BUILT_IN.values():
        rows = [[*task.text_columns, task.kind.column]]
        rows += [[*[MARKUP] * len(task.text_columns), str(y)] for y in (0, task.kind.top)]
        for split in ("train", "dev"):
            (folder / course_file(task.name, split)).write_text("\n".join(map("\t".join, rows)))
    config = ROOT / "configs/reports/pavel-mixed.json"
    return Run(tiny_bert, folder / "<b>run", {"minbert.data": str(folder)}, config).train()


@pytest.fixture(scope="module")
def one_task(run):
    settings = {"minbert.tasks": {"sst": None, "quora": None}, "minbert.reported": None}
    return run.but(settings | {"minbert.max_steps": 1}).train()


def test_users_text_stays_text(run):
    page = Page(run)
    assert page.texts.count(MARKUP) >= 5 and "<b>run" in page.texts
    assert "script" not in dict(page.tags)


def test_every_plot_is_inside_the_file(run):
    tags = Page(run).tags
    assert not [tag for tag, each in tags if tag != "img" and {"src", "href"} & each.keys()]
    images = [each for tag, each in tags if tag == "img"]
    assert [image["alt"] for image in images] == [
        *("Training loss", "Dev score", "Dev loss"),
        *("Labels", "Confusion matrix", "Accuracy by class", "Precision and recall"),
        *("Labels", "Confusion matrix", "Accuracy by class", "Precision and recall"),
        "Errors by word overlap",
        *("Labels", "Predictions against labels", "Errors by word overlap"),
    ]
    for image in images:
        svg = base64.b64decode(image["src"].removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_scores_stand_beside_the_reports(run):
    page, (low, high) = Page(run), run.metrics["intervals"]["sst"]
    accuracy = run.metrics["dev"]["sst"]["accuracy"]
    assert page.after("This run", 2) == [f"{accuracy:.3f}", f"({low:.3f} to {high:.3f})"]
    own = page.after("Pavel and Mendoza-Perez, this system", 4)
    assert own == ["0.358", "0.772", "0.660", "0.653"]
    assert page.after("Wu, best system", 4) == ["0.548", "0.894", "0.776", "0.777"]


def test_a_page_of_one_task_and_one_step(one_task):
    assert Page(one_task).after("This run", 2) == ["-", "-"]


def test_compare_prints_a_line_for_each_run(run, one_task):
    result = CliRunner().invoke(app, ["compare", str(run.output), str(one_task.output)])
    header, first, second, *notes = result.stdout.splitlines()
    for line, each, reported in ((first, run, "0.653"), (second, one_task, "-")):
        assert line.startswith(str(each.output))
        assert line[header.index("overall") :].startswith(f"{each.metrics['dev']['overall']:.3f} (")
        assert line[header.index("reported") :].startswith(reported)
    assert "different dev examples" in notes[-1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "only a finished run has metrics"),
        ("{", "is not JSON"),
        ("[]", "is not a run's metrics.json"),
        ('{"dev": null, "intervals": {}, "train": {}}', "is not a run's metrics.json"),
        ('{"dev": {}, "intervals": {}, "train": {}}', "its metrics are incomplete"),
    ],
)
def test_compare_names_what_is_not_a_run(tmp_path, content, cause):
    if content:
        (tmp_path / "metrics.json").write_text(content)
    result = CliRunner().invoke(app, ["compare", str(tmp_path)])
    assert result.exit_code == 1 and cause in result.stderr
