import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast import InputError, Predictor
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.reranking.head import LIST_LENGTH, _lists
from minbert_fast.kinds.reranking.kind import Reranking
from minbert_fast.kinds.structured import objects
from tests.models import REAL_DATA, needs_real_data

TRECQA = REAL_DATA / "tasks/trecqa/dev.csv"


def test_a_querys_rows_may_lie_anywhere(learn):
    _, examples, kind = learn("query,passage,label\nq,a,1\nr,b,yes\nq,c,0\nr,d,maybe\nr,e,2\n")
    assert (examples.texts[0], examples.labels.tolist()) == (["q", "r"], [[1, 0], [1, 2]])
    assert kind.as_in_file(examples).texts[1] == list("acbe")
    assert "skipped 1 row with a label that is not a number from 0 up (line 5)" in examples.notes[0]


def test_pairs_that_trained_as_classes_still_do(learn):
    content = "question,sentence,label\nq,a,1\nq,b,0\n"
    assert (learn(content).kind.name, learn(content, "reranking").kind.name) == (
        "classes",
        "reranking",
    )


def test_a_file_with_no_order_in_it_is_refused(learn):
    with pytest.raises(InputError, match="no query has passages that differ in label"):
        learn("query,passage,label\nq,a,1\nr,b,0\n", "reranking")


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 2]), min_size=1, max_size=60))
def test_the_lists_hold_every_passage_and_each_has_a_relevant_one(grades):
    lists = _lists(np.arange(len(grades)), grades := np.array(grades))
    assert {*np.concatenate(lists)} == {*range(len(grades))}
    for each in lists:
        assert len({*each}) == len(each) <= LIST_LENGTH and grades[each].any() == grades.any()


def test_a_tie_gains_nothing_from_the_files_order():
    metric = Reranking.metrics[1]
    assert (
        metric(Outcome(metric, objects([[1, 0, 0, 0]]), objects([[0.5] * 4]), np.zeros(1))) == 1 / 4
    )


def assert_scores_are_trec_evals(ours, frame, scores):
    judged, found = {}, {}
    for row, (query, grade, score) in enumerate(zip(frame.qtext, frame.label, scores, strict=True)):
        name = f"{9 - grade}-{row}"  # In a tie, trec_eval puts the last name first.
        judged.setdefault(query, {})[name], found.setdefault(query, {})[name] = grade, float(score)
    judged = {query: grades for query, grades in judged.items() if any(grades.values())}
    names = {"map", "recip_rank", "ndcg_cut_10"}
    theirs = pd.DataFrame(pytrec_eval.RelevanceEvaluator(judged, names).evaluate(found)).T
    theirs["recip_rank"] *= theirs["recip_rank"] >= 0.1
    expected = theirs[["map", "recip_rank", "ndcg_cut_10"]].mean().tolist()
    assert [ours[name] for name in ("map", "mrr@10", "ndcg@10")] == pytest.approx(
        expected, abs=1e-3
    )


@needs_real_data
def test_the_scores_are_trec_evals_and_dev_is_split_by_query(quickly):
    frame = pd.read_csv(TRECQA)
    frame["label"] *= 1 + frame.index % 2
    run, pairs = quickly(frame), frame[["qtext", "atext"]]
    assert run.metrics["dev"]["task"]["examples"] == round(frame.qtext.nunique() / 10)
    assert_scores_are_trec_evals(
        run.predictor.evaluate(pairs, frame.label), frame, run.predictor.predict(pairs)
    )


@needs_real_data
@pytest.mark.large
def test_a_published_reranker_scores_as_under_sentence_transformers():
    from sentence_transformers import CrossEncoder

    name, frame = "cross-encoder/ms-marco-MiniLM-L6-v2", pd.read_csv(TRECQA)[:200]
    pairs, model = frame[["qtext", "atext"]], Predictor(name)
    theirs = CrossEncoder(name).predict(pairs.to_numpy().tolist())
    np.testing.assert_allclose(model.predict(pairs), theirs, atol=1e-4)
    assert_scores_are_trec_evals(model.evaluate(pairs, frame.label), frame, theirs)
