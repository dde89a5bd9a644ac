import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from minbert_fast import InputError, Predictor
from minbert_fast.kinds.multi_label.kind import MAX_LABELS, MultiLabel
from minbert_fast.kinds.threshold import best_shared_threshold
from minbert_fast.report.run_files import read_predictions
from tests.models import REAL_DATA, needs_real_data

LABELS = [["anger", "joy"], ["joy"], [], ["fear"]]
FLAGS = [[1, 0, 1], [0, 0, 1], [0, 0, 0], [0, 1, 0]]
NAMES = ("anger", "fear", "joy")


def table(spell, rows=LABELS):
    return pd.DataFrame({"text": list("abcd"), "labels": list(map(spell, rows))})


@pytest.mark.parametrize(
    "spell",
    [",".join, " ; ".join, "|".join, " ".join, json.dumps, repr, lambda x: str(np.array(x))],
)
def test_each_spelling_gives_the_same_labels(learn, spell):
    _, examples, kind = learn(table(spell).to_csv(index=False), "multi-label")
    assert (kind.names, examples.labels.tolist(), examples.notes) == (NAMES, FLAGS, [])


def test_lists_show_the_kind_and_may_be_flags(learn):
    assert learn(table(list)).examples.labels.tolist() == FLAGS
    _, examples, kind = learn(table(list, FLAGS))
    assert (kind.names, examples.labels.tolist()) == (("0", "1", "2"), FLAGS)
    assert learn(table(list, FLAGS), classes=NAMES).kind.names == NAMES


def test_one_joined_label_is_ambiguous(learn):
    with pytest.raises(InputError, match=r"could be one class or a list.*give multi-label"):
        learn("text,label\na,joy\nb,anger\nc,joy;anger\n")


def test_a_column_for_each_label(quickly, command, tmp_path):
    frame = pd.DataFrame(FLAGS * 5, columns=NAMES).assign(text=[f"dog {x}" for x in range(20)])
    run = quickly(frame, label=NAMES, dev=frame)
    assert run.predictor.classes() == list(NAMES) == list(run.predictor.threshold())
    expected = run.metrics["dev"]["task"]["micro_f1"]
    frame.iloc[:, ::-1].to_csv(path := tmp_path / "reversed.csv", index=False)
    flags = [f"--label={name}" for name in reversed(NAMES)]
    for more in ([], flags):
        assert (
            json.loads(command("evaluate", run.folder / "model", path, *more).stdout)["micro_f1"]
            == expected
        )
    for labels in (frame[list(NAMES)], LABELS * 5):
        assert run.predictor.evaluate(frame["text"], labels)["micro_f1"] == expected


def test_a_bad_row_costs_that_row_alone(learn):
    _, examples, _ = learn("text,x,y\na,1,0\nb,-1,1\nc,,1\nd,0,1\n", label=["x", "y"])
    assert examples.lines.tolist() == [2, 5]
    assert "skipped 2 rows with a label that is neither 0 nor 1 (lines 3, 4)" in examples.notes[0]


def test_labels_that_look_alike_are_noted(learn):
    (note,) = learn(table(list, [["joy", "fear"], ["joy"], ["joy."], []])).examples.notes
    assert 'the labels "joy" (2) and "joy." (1) look alike' in note


def test_too_many_labels_are_refused(learn):
    with pytest.raises(InputError, match="more than 2,000 labels, the limit"):
        learn([{"text": "a", "labels": [f"l{x}", "b"]} for x in range(MAX_LABELS)])


def test_the_shared_threshold_is_the_best():
    rng = np.random.default_rng(0)
    is_so = rng.random(300) < (probabilities := rng.random(300) ** 3)
    best = max(f1_score(is_so, probabilities >= each) for each in probabilities)
    assert f1_score(is_so, probabilities >= best_shared_threshold(is_so, probabilities)) == best


def test_a_kept_head_gains_labels_and_keeps_its_own(quickly):
    first = quickly(pd.concat([table(list)] * 3), dev=table(list))
    more = pd.DataFrame({"text": list("abcd"), "labels": [["joy", "love"], ["love"], [], ["joy"]]})
    second = quickly(more, "second", dev=more, model=first.folder / "model", lr=0)
    before, after = (
        pd.DataFrame(each.probabilities(["a dog"]), columns=each.classes())
        for each in (first.predictor, second.predictor)
    )
    assert {*after} == {*NAMES, "love"}
    np.testing.assert_allclose(after[list(NAMES)], before, atol=1e-6)


@needs_real_data
def test_the_scores_are_scikit_learns_on_goemotions(quickly):
    frame = pd.read_csv(REAL_DATA / "tasks/goemotions/dev.csv")
    run = quickly(frame[:600], dev=frame[600:1200])
    dev = read_predictions(run.folder)["task"].outcome
    assert dev.predictions.any() and isinstance(Predictor(run.folder / "model").threshold(), dict)
    for metric in MultiLabel.metrics:
        theirs = f1_score(dev.labels, dev.predictions, average=metric.name[:5], zero_division=0)
        assert run.metrics["dev"]["task"][metric.name] == pytest.approx(theirs)
