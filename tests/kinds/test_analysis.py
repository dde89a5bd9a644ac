import numpy as np
import pytest

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds.metrics import ACCURACY, Outcome
from minbert_fast.kinds.one_label import analysis
from minbert_fast.report.plots import smoothed

SST, STS = BUILT_IN["sst"].kind, BUILT_IN["sts"].kind
OUTCOME = Outcome(
    ACCURACY, *np.array([[0, 0, 0, 2, 2], [0, 1, 1, 2, 0], [9, 1, 3, 0, 2]], dtype=float)
)


def test_confusion_has_a_row_for_each_label():
    assert analysis.confusion(OUTCOME, 3).tolist() == [[1, 2, 0], [0, 0, 0], [1, 0, 1]]


def test_class_accuracy_has_no_value_for_an_absent_class():
    values = analysis.class_accuracy(OUTCOME, 3).values
    assert values == pytest.approx([1 / 3, np.nan, 1 / 2], nan_ok=True)


def test_worst_errors_are_the_furthest_and_then_the_surest():
    assert SST.worst_errors(OUTCOME, 10).tolist() == [4, 2, 1]
    assert SST.worst_errors(OUTCOME, 1).tolist() == [4]
    assert STS.worst_errors(OUTCOME, 10).tolist() == [4]


def test_word_overlap_ignores_case_and_punctuation():
    assert analysis.word_overlap("The cat, the hat.", "A CAT!") == 1 / 4
    assert analysis.word_overlap("?", "!") == 0


def test_errors_by_overlap():
    pairs = [("a", "b"), ("a", "a"), ("a", "A"), ("a b c", "a b c d e")]
    rates = analysis.errors_by_overlap(pairs, np.array([False, True, False, True]))
    assert (rates.hits.tolist(), rates.totals.tolist()) == ([0, 0, 0, 1, 1], [1, 0, 0, 1, 2])


def test_label_shares():
    assert analysis.label_shares([0, 4], [1, 3], SST).tolist() == [0.25, 0, 0, 0, 0.75]
    assert analysis.label_shares([0.9, 1, 4.2, 5], None, STS).tolist() == [0.25, 0.25, 0, 0, 0.5]


def test_smoothing():
    assert smoothed([1, 2, 3, 4], [8, 6, 3, 1], 2) == ([1.5, 3.5], [7, 2])
    assert smoothed([1], [8], 40) == ([1], [8])
