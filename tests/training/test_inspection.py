import json

import pytest
from typer.testing import CliRunner

from minbert_fast.cli import app


@pytest.fixture
def inspect(tmp_path):
    def inspect(content, *flags):
        (path := tmp_path / "data.csv").write_text(content)
        return CliRunner().invoke(app, ["inspect", str(path), *flags], catch_exceptions=False)

    return inspect


def test_it_shows_columns_labels_lengths_and_what_is_left_out(inspect, tiny_bert):
    content = f"id;Body;Stars\n1;a man;5\n2;;1\n3;{'a ' * 70};1\n4;a;5\n"
    found = json.loads(inspect(content, "--text=body", "--json", f"--model={tiny_bert}").stdout)
    skipped, cut = found.pop("notes")
    assert "(line 3)" in skipped and "to 64 tokens (line 4)" in cut
    assert (found.pop("words")["max"], found.pop("tokens")["median"]) == (70, 4)
    assert found == {
        **{"format": "separated by semicolons", "text": ["Body"], "label": "Stars"},
        **{"examples": 3, "skipped": 1, "truncated": 1},
        **{"kind": "classes", "classes": {"1": 1, "5": 2}},
    }


def test_as_a_built_in_task_and_as_text(inspect):
    printed = inspect("question1,question2,label\na,b,Duplicate\n", "--task=quora").stdout
    assert "classes    0: 0, 1: 1\n" in printed and "text       question1, question2\n" in printed


def test_a_file_without_labels(inspect):
    found = json.loads(inspect("id,sentence\n1,a\n2,b\n", "--task=sst", "--json").stdout)
    assert (found["examples"], found["label"]) == (2, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--label=stars"], 'no header names a label (stars); line 1 reads as ["text", "label"]'),
        (["--label=text"], "text cannot be both"),
        (["--task=quora", "--text=text"], "takes 2 text column(s)"),
        (["--task=mine"], "--task takes sst, quora, sts"),
    ],
)
def test_a_wrong_flag_gets_one_line(inspect, flags, cause):
    result = inspect("text,label\na,1\nb,2\n", *flags)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1) and cause in result.stderr
