"""Labels as they stand in users' files."""

import csv
import io
import json
import re

import numpy as np
import pytest

from minbert_fast.data.columns import Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.one_label.reading import read_examples


def table(labels, separator=","):
    rows = [("text", "label"), *((f"review {n}", label) for n, label in enumerate(labels))]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def json_lines(labels):
    return "\n".join(json.dumps({"text": f"review {n}", "label": x}) for n, x in enumerate(labels))


@pytest.mark.parametrize("marker", ["#N/A", "N/A", "NULL", "NaN", "nan", "<NA>", "\\N", "-"])
@pytest.mark.parametrize("labels", [["bad", "good"], ["0", "1"], ["0.5", "1.5"]])
def test_a_marker_for_no_label_is_skipped_and_named(inspect, labels, marker):
    found = inspect(table([*labels, marker, *labels]))
    assert (found["examples"], found["skipped"]) == (4, 1)
    assert found["notes"].endswith("for no label (line 4)")


def test_json_has_its_own_markers(inspect):
    found = inspect(json_lines(["bad", "good", float("nan"), None]))
    assert found["classes"] == {"bad": 1, "good": 1} and "(lines 3, 4)" in found["notes"]


def test_a_marker_that_is_listed_is_a_class(tmp_path):
    (path := tmp_path / "data.csv").write_text(table(["good", "N/A", "NULL"]))
    rows = CompleteRows(find_columns(path, Wanted()))
    examples, _ = read_examples(rows, Classes("label", ("good", "N/A")))
    assert (examples.labels.tolist(), rows.skipped) == ([0, 1], 1)


def test_a_minus_beside_a_plus_is_a_class(inspect):
    assert inspect(table("+-+"))["classes"] == {"+": 2, "-": 1}


@pytest.mark.parametrize(
    ("labels", "doubtful"), [("012", "-1"), (["bad", "good"], "NA"), (["bad", "good"], "None")]
)
def test_what_may_mean_no_label_is_a_class_with_advice_that_works(inspect, labels, doubtful):
    content = table([*labels] * 10 + [doubtful] * 2)
    found = inspect(content)
    assert found["classes"][doubtful] == 2
    advice = re.search(r"add (--ignore-label.\S+)", found["notes"])[1]
    found = inspect(content, *advice.split())
    assert (list(found["classes"]), found["skipped"]) == (list(labels), 2)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1.1", "1.10", "1.2", "2.1"], ["1.1", "1.10", "1.2", "2.1"]),
        (["010", "10"], ["010", "10"]),
        (["2E3", "7"], ["7", "2E3"]),
        (["1", "1.0", "2"], ["1", "2"]),
        (["9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
        (["caf\u00e9", "cafe\u0301", "tea"], ["caf\u00e9", "tea"]),
        (["OK", "\uff2f\uff2b", "bad"], ["bad", "OK"]),
        (['["hot"]', "['late']", "hot"], ["hot", "late"]),
    ],
)
def test_spellings_of_classes(inspect, labels, classes):
    assert list(inspect(table(labels), "--kind=classes")["classes"]) == classes


def test_a_list_of_one_label_is_that_label(inspect):
    assert inspect(json_lines([["hot"], ["late"]]))["classes"] == {"hot": 1, "late": 1}


@pytest.mark.parametrize("slip", ["good.", "goood", "göod"])
def test_classes_that_look_alike_are_named(inspect, slip):
    found = inspect(table(["good", "bad"] * 20 + [slip]))
    assert f'"good" (20) and "{slip}" (1) look alike' in found["notes"]


def test_many_different_scores_keep_their_values(tmp_path):
    scores = np.random.default_rng(0).normal(size=25_000).tolist()
    (path := tmp_path / "data.csv").write_text(table([*scores[:24_000], -99, *scores[24_000:]]))
    columns = find_columns(path, Wanted(), Reading(ignored_labels=("-99",)))
    examples, labels = read_examples(CompleteRows(columns), None)
    assert (labels.low, labels.high) == (min(scores), max(scores))
    assert examples.labels.tolist() == [labels.parse(str(score)) for score in scores]


def test_percentages_are_a_score(inspect):
    found = inspect(table(f"{n * 2.5}%" for n in range(40)))
    assert (found["kind"], found["scores"]["max"]) == ("score", 97.5)


@pytest.mark.parametrize(
    ("labels", "readings"),
    [
        (["500", "875", "1.000", "1.250"], ("decimals (1)", "thousands (1000)")),
        (["500", "875", "1,250"], ("decimals", "thousands")),
        (["1,2", "2,3", "1", "3"], ("a decimal (1.2)", "a list of two labels")),
        (["joy", "anger", "joy,anger"], ("one class", "a list of several labels")),
        (["10%", "0.2", "30%"], ("a percentage", "a fraction")),
    ],
)
def test_a_label_with_two_readings_names_both(inspect, labels, readings):
    error = inspect(table(labels, ";"))["error"]
    assert all(reading in error for reading in readings)


@pytest.mark.parametrize(
    "several", [["joy", "anger"], [0, 1, 0], {"text": ["Paris"], "answer_start": [3]}]
)
def test_several_labels_in_a_row_are_no_class(inspect, several):
    for content in (json_lines([several, ["joy"]]), table([str(several), "['joy']"])):
        assert "not one label" in inspect(content, "--kind=classes")["error"]
        assert inspect(content).get("kind") == (
            "multi-label" if isinstance(several, list) else None
        )


def test_two_label_columns_are_no_class(inspect):
    given = "text,joy,anger\na,0,1\nb,1,0\n", "--label=joy", "--label=anger"
    assert inspect(*given)["classes"] == {"joy": 1, "anger": 1}
    found = inspect(*given, "--kind=classes")
    assert "--label is given as joy and anger" in found["error"]
