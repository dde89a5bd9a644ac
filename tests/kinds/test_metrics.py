import numpy as np
import pytest

from minbert_fast.kinds import metrics


def outcome(labels, predictions, metric=metrics.ACCURACY):
    return metrics.Outcome(metric, np.array(labels), np.array(predictions), np.zeros(len(labels)))


def test_scores():
    outcomes = {
        "sst": outcome([0, 1, 2, 3], [0, 1, 2, 4]),
        "quora": outcome([0, 1], [1, 1]),
        "sts": outcome([1, 2, 3], [1, 3, 2], metrics.PEARSON),
    }
    expected = {"sst": 0.75, "quora": 0.5, "sts": 0.5, "overall": 2 / 3}
    assert metrics.scores(outcomes) == pytest.approx(expected)


def test_a_constant_prediction_has_no_correlation():
    assert metrics.scores({"sts": outcome([1, 2], [3, 3], metrics.PEARSON)}) == {
        "sts": 0,
        "overall": 0.5,
    }


def test_intervals_agree_with_the_normal_approximation():
    half_right = outcome([1] * 2500, [0, 1] * 1250)  # One standard error is 0.01.
    intervals = metrics.intervals({"sst": half_right, "quora": half_right})
    assert intervals["sst"] == pytest.approx([0.4804, 0.5196], abs=0.002)
    assert intervals["overall"] == pytest.approx([0.4861, 0.5139], abs=0.002)


def test_a_gain_is_measured_on_the_same_examples():
    """The two differ on 100 of 2,500 examples, so one standard error is 0.0039."""
    worse = outcome([1] * 2500, [0] * 1300 + [1] * 1200)
    better = outcome([1] * 2500, [0] * 1200 + [1] * 1300)
    intervals = metrics.gain_intervals({"sst": better}, {"sst": worse})
    assert intervals["sst"] == pytest.approx([0.0323, 0.0477], abs=0.001)


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_a_correlation_in_parts_equals_numpys(spread):
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    whole = outcome(2.5 + x, 2.5 + spread * (x + noise), metrics.PEARSON)
    score = metrics.RunningScore(metrics.PEARSON)
    for rows in np.array_split(np.arange(1000), 7):
        score.add(whole.take(rows))
    assert score.value == pytest.approx(np.corrcoef(x, x + noise)[0, 1], rel=1e-6)


def test_a_constant_that_rounds_has_no_correlation():
    constant = outcome(np.arange(100_000) % 5, np.full(100_000, 2.7), metrics.PEARSON)
    assert metrics.scores({"sts": constant})["sts"] == 0
