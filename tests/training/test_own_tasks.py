"""Tasks that users describe, from their files to a model that speaks their labels."""

import base64
import csv
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from minbert_fast import Predictor
from minbert_fast.cli import app
from minbert_fast.errors import InputError
from minbert_fast.kinds.stock_forms import EXAMPLE
from minbert_fast.report.run_files import read_predictions
from tests import needs
from tests.models import SAMPLE, same_prediction, sample_rows
from tests.training.jobs import EXACT, assert_refused
from tests.training.plain import assert_trains_as_plain_pytorch

MOODS = ["=awful", "<b>bad</b>", "$\\so$ so", "good", "最高"]
REVIEWS = [(text, int(label)) for text, label in sample_rows("ids-sst-train.csv")]
PAIRS = [(a, b, float(score)) for a, b, score in sample_rows("sts-train.csv")]


def write(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.fixture
def reviews(tmp_path):
    rows = [
        (text, label + 1, MOODS[label], f"topic {i % 16}")
        for i, (text, label) in enumerate(REVIEWS)
    ]
    return write(tmp_path / "reviews.csv", ["Body", "Stars", "Mood", "Topic"], rows)


@pytest.fixture
def tasks(reviews, tmp_path):
    rows = [(a, b, 1000 + 200 * y, "same" if y > 2.5 else "other") for a, b, y in PAIRS]
    pairs = {"train": write(tmp_path / "pairs.csv", ["a", "b", "price", "match"], rows)}
    pairs["text"], single = ["a", "b"], {"train": reviews, "text": "body"}
    return {
        "beta_reviews": single | {"label": "mood", "kind": "ordered", "classes": MOODS},
        "stars": single | {"label": "stars", "loss": "squared-error", "pooling": "mean"},
        "topics": single | {"label": "topic"},
        "price": pairs | {"label": "price", "kind": "score"},
        "near": pairs | {"label": "price", "range": [1000, 2000], "head": "cosine"},
        "match": pairs | {"label": "match", "classes": ["other", "same"], "ranking_weight": 1},
    }


def test_one_task_needs_no_config(run, command, reviews):
    result = command(f"--train={reviews}", "--text=body", "--label=stars")
    assert result.exit_code == 0 and "sample" not in result.stderr
    assert "text: Body; label: Stars, as 5 classes" in result.stderr
    assert list(run.metrics["dev"]) == ["task", "overall"]
    assert run.metrics["dev"]["task"]["examples"] == round(len(REVIEWS) / 10)
    rows = list(csv.DictReader(io.StringIO(cli("predict", run.output / "model", reviews))))
    accuracy = np.mean(
        [int(row["prediction"]) == y + 1 for row, (_, y) in zip(rows, REVIEWS, strict=True)]
    )
    assert json.loads(cli("evaluate", run.output / "model", reviews))["accuracy"] == accuracy
    assert list(rows[0])[2:] == [f"probability_{stars}" for stars in range(1, 6)]


@pytest.mark.draws_page
def test_six_tasks_train_as_in_plain_pytorch_and_keep_their_labels(run, tasks, reviews):
    run = run.but(EXACT | {"minbert.tasks": tasks, "minbert.max_steps": 12}).train()
    assert run.logged("task") == [*tasks] * 2
    assert_trains_as_plain_pytorch(run)
    assert cli("compare", run.output).split()[1:7] == [*tasks]

    model = Predictor(run.output / "model")
    assert (model.classes("beta_reviews"), model.classes("stars")) == (MOODS, [1, 2, 3, 4, 5])
    for name, dev in read_predictions(run.output).items():
        texts = dev.texts if dev.task.is_pair else [text for (text,) in dev.texts]
        expected = dev.task.kind.decode(dev.outcome.predictions).tolist()
        assert model.predict(texts, name).tolist() == [*map(same_prediction, expected)]
    assert 1000 < model.predict([PAIRS[0][:2]], "price")[0] < 2000

    page = (run.output / "report.html").read_text()
    assert "<b>bad" not in page and "best system" not in page
    drawn = [ElementTree.fromstring(base64.b64decode(x)) for x in re.findall('base64,(.*?)"', page)]
    assert {*MOODS} <= {text for svg in drawn for text in svg.itertext()}


def test_exports_predict_in_the_users_labels(run, tasks, tmp_path):
    needs.package("sentence_transformers")
    model = Predictor(run.but({"minbert.tasks": tasks}).train().output / "model")
    for name, task in tasks.items():
        exec(model.export(tmp_path / name, name), names := {})
        (expected,) = model.predict([eval(EXAMPLE[task["text"] != "body"])], name).tolist()
        assert names["prediction"] == same_prediction(expected)


def test_a_predicted_class_stays_text_in_a_spreadsheet(run, tmp_path):
    path = write(tmp_path / "a.csv", ["text", "label"], [(x, f"={y}") for x, y in REVIEWS])
    run = run.but({"minbert.tasks.mine.train": path}).train()
    rows = csv.DictReader(io.StringIO(cli("predict", run.output / "model", path)))
    assert {row["prediction"][:2] for row in rows} == {"'="}


def test_own_tasks_join_those_of_a_data_folder(run, tasks):
    settings = {"minbert.data": str(SAMPLE), "minbert.tasks": {"sts": None, "x": tasks["price"]}}
    assert list(run.but(settings).prepare().corpus.tasks) == ["sst", "quora", "x"]


def test_rows_that_are_cut_or_in_both_files_are_named(run, tmp_path):
    train = write(tmp_path / "t.csv", ["text", "label"], [("a", 0), ("a " * 70, 1), ("b", 1)])
    dev = write(tmp_path / "d.csv", ["sentence", "class"], [("c", 0), ("b", 0)])
    notes = "\n".join(
        run.but({"minbert.tasks.x": {"train": train, "dev": dev}}).prepare().corpus.notes
    )
    assert "t.csv: cut 1 row to 64 tokens (line 3)" in notes
    assert "1 row also in train (line 3)" in notes


def test_the_seed_of_a_run_leaves_its_dev_rows(run, tasks):
    def dev_lines(seed, split_seed):
        task = tasks["topics"] | {"split_seed": split_seed}
        other = run.but({"minbert.seed": seed, "minbert.tasks.x": task}, f"{seed}-{split_seed}")
        return other.prepare().corpus.dev["x"].lines.tolist()

    assert dev_lines(0, 0) == dev_lines(1, 0) != dev_lines(0, 1)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("beta_reviews", {"classes": None}, "needs the order of the classes; list them"),
        ("beta_reviews", {"classes": MOODS[:2]}, r"line \d+: Mood is .*; expected one of"),
        ("match", {"classes": None}, "no class is known to mean similar"),
        ("near", {"range": [0, 1]}, "expected a number from 0 to 1"),
        ("price", {"head": "linear"}, r"takes 1 text\(s\), not 2"),
    ],
)
def test_parts_that_do_not_fit_the_file_are_refused(run, tasks, name, change, cause):
    with pytest.raises(InputError, match=cause):
        run.but({"minbert.tasks.x": tasks[name] | change}).prepare()


def test_unusual_columns_get_one_line(command, reviews):
    assert_refused(
        command(f"--train={reviews}"), '["Body", "Stars", "Mood", "Topic"]; choose with --text'
    )


def test_reading_flags_reach_every_command_and_the_classes_are_counted(run, command, tmp_path):
    lines = (f"{['café', 'thé', '?'][n % 3]}\t{text}\n" for n, (text, _) in enumerate(REVIEWS[:30]))
    (path := tmp_path / "reviews.tsv").write_text("".join(lines), "utf-16")
    flags = "--no-header", "--encoding=utf-16", "--ignore-label=?", "--text=2"
    printed = command(f"--train={path}", f"--dev={path}", "--label=1", *flags).stderr
    assert printed.index("train examples: café: 10, thé: 10\n") < printed.index("steps of 8")
    model = run.output / "model"
    assert json.loads(cli("evaluate", model, path, *flags))["skipped"] == 10
    assert cli("predict", model, path, *flags).count("\n") == 31
    assert (
        json.loads(cli("embed", model, path, *flags, "--output", tmp_path / "v.npy"))["rows"] == 30
    )
