import csv
import io
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from minbert_fast.cli import app
from tests import needs
from tests.inference.saved import FILES, dev_examples
from tests.models import REAL_DATA, SAMPLE, needs_real_data

PROGRAM = [sys.executable, "-m", "minbert_fast"]
TEXTS = ["good, really", "a man; a dog", "the film"]


@pytest.fixture
def command(model, tmp_path):
    def command(name, content, *flags, file="input.csv"):
        if isinstance(content, str):
            (tmp_path / file).write_bytes(content.encode())
            content = tmp_path / file
        arguments = [name, model, content, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return command


def table(result):
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_evaluate_repeats_a_runs_own_scores(tiny_bert, tmp_path, monkeypatch):
    needs.package("deepspeed")
    from tests.training.jobs import EXACT, Run

    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    run = Run(tiny_bert, tmp_path / "run", EXACT).train()
    for task, name in FILES.items():
        arguments = ["evaluate", run.output / "model", SAMPLE / name, "--task", task]
        printed = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)
        expected = run.metrics["dev"][task]
        assert {key: printed[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_evaluate_counts_and_names_what_it_skips(command):
    result = command("evaluate", "sentence\tsentiment\na\t1\nb\t\nc\t2\td\ne\t0\n", "--task=sst")
    printed = json.loads(result.stdout)
    assert (printed["examples"], printed["skipped"]) == (2, 2)
    assert "(line 3)" in result.stderr and "(line 4)" in result.stderr


@pytest.mark.parametrize("task", FILES)
def test_predict_prints_the_predictors_values_in_order(command, predictor, task):
    rows, (examples, _) = (
        table(command("predict", SAMPLE / FILES[task], "--task", task)),
        dev_examples(task),
    )
    printed = np.array([list(row.values()) for row in rows], dtype=np.float32)
    assert printed[:, 0].tolist() == list(range(len(examples)))
    assert printed[:, 1].tolist() == predictor.predict(examples, task).tolist()
    if task != "sts":
        assert printed[:, 2:].tolist() == predictor.probabilities(examples, task).tolist()


def test_predict_keeps_every_row(command):
    content = 'id\tsentence\nq\t"two\nlines"\n\nr\t\ns\ttoo\tmany\n007\tNA\n' + "t\tgood\n" * 5
    rows = table(result := command("predict", content, "--task=sst"))
    assert [row["id"] for row in rows] == ["q", "r", "2", "007", *"ttttt"]
    assert [row["prediction"] == "" for row in rows] == [index == 2 for index in range(9)]
    assert "no prediction for 1 row with too many or too few fields (line 6)" in result.stderr
    assert "kept 1 row with an empty text (line 5)" in result.stderr


def test_a_text_that_is_cut_is_named_by_its_line(command):
    result = command("predict", f"sentence\na\n{'a ' * 50}\n", "--task=sst")
    assert len(table(result)) == 2 and "cut 1 row to 40 tokens (line 3)" in result.stderr


def test_an_id_stays_text_in_a_spreadsheet(command):
    result = command("predict", 'id\tsentence\n=1+1\ta\n-5\ta\n@x\ta\na,"b\ta\n', "--task=sst")
    assert [row["id"] for row in table(result)] == ["'=1+1", "-5", "'@x", 'a,"b']
    assert "(lines 2, 4)" in result.stderr


@pytest.mark.parametrize(
    ("task", "header", "spell"),
    [
        ("sst", "Predicted_Sentiment", int),
        ("quora", "Predicted_Is_Paraphrase", float),
        ("sts", "Predicted_Similiary", str),
    ],
)
def test_a_submission(command, predictor, task, header, spell):
    content = "\tid\tsentence\tsentence1\tsentence2\n5\tab12\tgood\ta man\ta dog\n"
    (value,) = predictor.predict(["good" if task == "sst" else ("a man", "a dog")], task)
    printed = command("predict", content, "--task", task, "--submission").stdout
    assert printed == f"id \t {header} \nab12 , {spell(value)} \n"


@needs_real_data
@pytest.mark.parametrize(
    ("task", "stem", "count"), [("sst", "ids-sst", 2210), ("sts", "sts", 1725)]
)
def test_the_courses_test_files(command, monkeypatch, task, stem, count):
    monkeypatch.setattr("minbert_fast.inference.overlap._CHUNK", 512)
    path = REAL_DATA / "cs224n" / f"{stem}-test-student.csv"
    rows = table(command("predict", path, "--task", task))
    assert len(rows) == count and all(row["prediction"] and len(row["id"]) == 25 for row in rows)


@pytest.mark.parametrize(
    ("file", "content", "flags"),
    [
        ("a.txt", "\ufeffgood, really\r\n\r\na man; a dog\r\nthe film", []),
        ("a.csv", "sentence\ngood, really\na man; a dog\n\nthe film\n", []),
        ("a.csv", 'My texts\n"Text"\n"good, really"\na man; a dog\nthe film\n', []),
        ("a.txt", "id\tText\n1\tgood, really\n2\ta man; a dog\n3\tthe film\n", []),
        ("a.csv", 'Review,n\n"good, really",1\na man; a dog,2\nthe film,3\n', ["--column=review"]),
    ],
    ids=["lines", "typed column", "saved column", "tab-delimited text", "named column"],
)
def test_embed_reads_each_layout(command, predictor, tmp_path, file, content, flags):
    result = command("embed", content, "--output", path := tmp_path / "v.npy", *flags, file=file)
    assert json.loads(result.stdout)["rows"] == 3
    np.testing.assert_array_equal(np.load(path), predictor.embed(TEXTS))


def test_embed_keeps_the_place_of_a_row_that_it_cannot_read(command, tmp_path):
    content = "id\ttext\n" + "1\ta\n" * 6 + "2\ttoo\tmany\n3\tb\n"
    result = command("embed", content, "--output", path := tmp_path / "v.npy")
    assert np.isnan(np.load(path)).any(1).tolist() == [index == 6 for index in range(8)]
    assert "wrote NaN for 1 row with too many or too few fields (line 8)" in result.stderr


def test_a_failed_embed_leaves_the_earlier_vectors(command, tmp_path):
    np.save(path := tmp_path / "v.npy", np.ones(3))
    (source := tmp_path / "a.txt").write_bytes(b"good\n" * 9 + b" " * 20000 + b"\n\xff\n")
    assert "line 11: not UTF-8" in command("embed", source, "--output", path).stderr
    assert np.load(path).tolist() == [1, 1, 1] and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["predict", "sentence\na\n"], "name a task"),
        (["predict", "sentence\na\n", "--task=sts"], "no header names a text (sentence1"),
        (["predict", "sentence\n", "--task=sst"], "no text in it"),
        (["evaluate", "id,sentence\n1,a\n", "--task=sst"], "a label (sentiment)"),
        (["embed", "sentence1,sentence2\na,b\n", "--output=v.npy"], "choose with --text"),
        (["embed", "sentence\na\n", "--output=input.csv"], "exists and is not a .npy file"),
        (["embed", "sentence\na\n", "--output=input.csv/v.npy"], "cannot write"),
    ],
)
def test_a_fault_gets_one_line_and_no_output(command, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.slow
def test_using_a_model_does_not_load_deepspeed(model, tmp_path):
    program = """
import sys
from minbert_fast.cli import app
model, file = sys.argv[1:]
for name, *rest in (["evaluate", file], ["predict", file], ["embed", file, "--output=v.npy"]):
    assert not app([name, model, *rest, "--task=sst"], standalone_mode=False)
assert "deepspeed" not in sys.modules
"""
    arguments = [sys.executable, "-c", program, model, SAMPLE / FILES["sst"]]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    untrained = "note: the model's accuracy is no better than a constant answer's\n"
    assert (done.returncode, done.stderr) == (0, untrained)
    assert {path.name for path in tmp_path.iterdir()} == {"v.npy"}


@pytest.mark.slow
def test_export_prints_only_its_program(model, tmp_path):
    # In a new process, as DeepSpeed logs only when it is first imported.
    flags = [model, "--task=sst", f"--output={tmp_path / 'stock'}"]
    program = subprocess.check_output([*PROGRAM, "export", *flags])
    exec(program, names := {})
    assert names["prediction"] in range(5)


def test_an_empty_id_stays_empty(command):
    rows = table(command("predict", "id,text\n1,good\n,bad\n3,fair\n", "--task=sst"))
    assert [row["id"] for row in rows] == ["1", "", "3"]


def test_predict_gives_a_row_for_each_after_a_late_quote(command, monkeypatch):
    monkeypatch.setattr("minbert_fast.inference.overlap._CHUNK", 512)
    lines = ['"good, cheap",1\n'] * 5000
    lines[3000] = '"a ""fine"" film",1\n'
    rows = table(command("predict", "text,label\n" + "".join(lines), "--task=sst"))
    assert len(rows) == 5000 and all(row["prediction"] for row in rows)


def test_half_a_character_gets_a_prediction(command):
    rows = table(command("predict", '{"text": "good"}\n{"text": "cut \\ud83d"}\n', "--task=sst"))
    assert [bool(row["prediction"]) for row in rows] == [True, True]


def test_a_model_whose_outputs_are_nan_gets_one_line(command, monkeypatch):
    monkeypatch.setattr(
        "minbert_fast.model.heads.Layers.forward",
        lambda *_: torch.full((1, 5), torch.nan),
    )
    result = command("evaluate", "text,label\na,1\n", "--task=sst")
    assert (result.exit_code, result.stdout) == (1, "") and "not finite" in result.stderr


@pytest.mark.slow
def test_a_full_disk_gets_one_line(model):
    arguments = ["predict", model, SAMPLE / FILES["sst"], "--task=sst"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*PROGRAM, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1
    assert done.stderr == "error: cannot write the output: No space left on device\n"


def test_no_room_for_a_temporary_file_gets_one_line(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.SpooledTemporaryFile", lambda _: open("/dev/full", "r+b"))  # noqa: SIM115
    (path := tmp_path / "long.csv").write_text(f"text,label\n{'word ' * 1000},1\n")
    result = CliRunner().invoke(app, ["inspect", str(path)], catch_exceptions=False)
    assert "temporary file: No space left on device; set TMPDIR" in result.stderr


@pytest.mark.slow
def test_a_terminated_embed_leaves_nothing(model, tmp_path):
    (source := tmp_path / "texts.csv").write_text("text\n" + "a man is slicing\n" * 2_000_000)
    (scratch := tmp_path / "scratch").mkdir()
    arguments = [*PROGRAM, "embed", model, source, "--output", scratch / "v.npy"]
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        while process.poll() is None and not any(scratch.glob(".*/v.npy")):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 143 and not [x for x in scratch.rglob("*") if x.is_file()]
    assert not any(scratch.glob(".*"))
