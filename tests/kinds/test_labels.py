from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.data.examples import Examples
from minbert_fast.errors import InputError
from minbert_fast.kinds.one_label.classes import MAX_CLASSES
from minbert_fast.kinds.one_label.inferring import infer_labels
from minbert_fast.kinds.one_label.score import Score


def infer(spellings, kind=None):
    return infer_labels("f.csv", "y", {str(x): line for line, x in enumerate(spellings, 2)}, kind)


@pytest.mark.parametrize(
    ("spellings", "kind", "classes", "has_order"),
    [
        (["10", "2.0", "-1", "2"], None, [-1, 2, 10], True),
        (
            ["Spam", "ham", "SPAM", "junk_mail", "Junk mail"],
            None,
            ["ham", "junk_mail", "Spam"],
            False,
        ),
        (["duplicate", "Not_duplicate"], None, ["Not_duplicate", "duplicate"], True),
        (["TRUE", "false"], None, ["false", "TRUE"], True),
        (["0,5", "1"], "classes", ["0.5", "1"], True),
        (["1", "2", "other"], "classes", ["1", "2", "other"], False),
        (range(77), "classes", list(range(77)), True),
    ],
)
def test_classes(spellings, kind, classes, has_order):
    labels = infer(spellings, kind)
    assert (labels.values.tolist(), labels.has_order) == (classes, has_order)
    assert {labels.parse(str(each)) for each in spellings} == set(range(len(classes)))


def test_a_score_of_any_range_is_learnt_from_0_to_5():
    labels = infer(["-1e3", "0,5", "4000"])
    assert [labels.parse(text) for text in ("-1000", "4000", "5000")] == [0, 5, 6]
    assert labels.decode(np.array([2.5])).tolist() == [1500]


@pytest.mark.parametrize(
    ("spellings", "kind", "cause"),
    [
        (["1", "2", "oops"], None, 'line 4: y is "oops", and not a number'),
        (["1,250", "3"], None, "whose comma could mark decimals or thousands"),
        (["high", "low"], "score", "not a number"),
        (range(21), None, "could be classes or a score; say which with --kind"),
        (["Good", "good"], None, 'y is always "Good"'),
        (range(MAX_CLASSES + 1), "classes", "more than 10,000 classes"),
    ],
)
def test_unclear_labels_name_the_cause(spellings, kind, cause):
    with pytest.raises(InputError, match=cause):
        infer(spellings, kind)


def test_a_comma_before_three_digits_marks_decimals_only_among_small_scores():
    assert Score("y").parse("1,250") == infer(["0", "1,250", "3,25", "5"]).parse("1,250") == 1.25
    prices = infer(["3", "900.5"])
    assert prices.parse("1,250") is None and "thousands" in prices.why_not("1,250")


@given(
    st.lists(st.integers(0, 30), min_size=2).filter(lambda each: len({*each}) > 1),
    st.floats(0.01, 0.99),
)
def test_a_split_keeps_every_row_and_shares_no_text(numbers, fraction):
    rows = np.arange(len(numbers))
    examples = Examples(Path(), [list(map(str, numbers))], rows, rows)
    train, dev = examples.split(fraction, 0)
    assert sorted([*train.lines, *dev.lines]) == rows.tolist() and len(train) and len(dev)
    assert dev.lines_also_in(train).count == 0 and dev.lines_also_in(examples).count == len(dev)
    assert abs(len({*dev.texts[0]}) - fraction * len({*numbers})) <= 1
    assert examples.split(fraction, 0)[1].texts == dev.texts
