"""Each score against its standard implementation, and the choice of a threshold."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as standard

from minbert_fast.kinds.metrics import Outcome, RunningScore
from minbert_fast.kinds.one_label import analysis
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.one_label.score import Score
from minbert_fast.kinds.threshold import best_threshold


def scores(kind, labels, predictions, confidences=None):
    """In two parts, as `evaluate` takes a file."""
    outcome, found = Outcome(None, labels, predictions, np.zeros(len(labels)), confidences), {}
    for metric in kind.metrics:
        running = RunningScore(metric)
        for rows in np.array_split(np.arange(len(labels)), 2):
            running.add(outcome.take(rows))
        found[metric.name] = running.value
    return found


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("threshold", [0.5, 2])
def test_two_classes(positive, threshold):
    rng = np.random.default_rng(0)
    labels = (rng.random(300) < 0.2).astype(float)
    confidences = (0.3 * (labels == positive) + 0.7 * rng.random(300)).round(1)  # With ties.
    said = np.where(confidences >= threshold, positive, 1 - positive).astype(float)
    own = {"pos_label": positive, "zero_division": 0}
    assert scores(
        Classes("", ("a", "b"), positive=positive), labels, said, confidences
    ) == pytest.approx(
        {
            "accuracy": standard.accuracy_score(labels, said),
            "macro_f1": standard.f1_score(labels, said, average="macro"),
            "precision": standard.precision_score(labels, said, **own),
            "recall": standard.recall_score(labels, said, **own),
            "f1": standard.f1_score(labels, said, **own),
            "auc": standard.roc_auc_score(labels == positive, confidences),
        }
    )
    precision, recall = analysis.precision_recall(
        labels == positive, confidences, sum(labels == positive)
    )
    expected = standard.precision_recall_curve(labels == positive, confidences)
    np.testing.assert_allclose([precision, recall], [each[-2::-1] for each in expected[:2]])


def test_many_classes_of_which_some_never_occur():
    labels, said = (
        np.random.default_rng(0).integers([[1], [0]], [[14], [12]], (2, 200)).astype(float)
    )
    kind = Classes("", tuple("abcdefghijklmnop"))
    assert scores(kind, labels, said) == pytest.approx(
        {
            "accuracy": standard.accuracy_score(labels, said),
            "macro_f1": standard.f1_score(labels, said, average="macro"),
        }
    )
    rows = kind.table(Outcome(None, labels, said, labels)).rows
    *shares, sizes = standard.precision_recall_fscore_support(labels, said, zero_division=np.nan)
    spelt = [[f"{x:.2f}".replace("nan", "-") for x in each] for each in shares]
    assert [row[:5] for row in sorted(rows)] == list(
        zip(kind.names, map(str, sizes), *spelt, strict=False)
    )
    assert [row[4] for row in rows] == sorted(row[4] for row in rows)


def test_a_score_on_its_own_scale():
    kind, rng = Score("", 10, 50), np.random.default_rng(0)
    labels = rng.integers(0, 6, 100).astype(float)
    said = labels + rng.normal(size=100)
    assert scores(kind, labels, said) == pytest.approx(
        {
            "pearson": stats.pearsonr(labels, said).statistic,
            "spearman": stats.spearmanr(labels, said).statistic,
            "rmse": standard.root_mean_squared_error(kind.decode(labels), kind.decode(said)),
        }
    )
    assert kind.metrics[-1].from_0_to_1(4) == 0.9


@pytest.mark.parametrize(
    ("sizes", "has_order", "expected"),
    [
        ((60, 40), True, (None, 1)),
        ((95, 5), True, ("f1", 1)),
        ((5, 95), True, ("macro_f1", 1)),
        ((5, 95), False, ("f1", 0)),
        ((13, 26, 19, 27, 15), True, (None, 1)),
        ((80, 10, 10), False, ("macro_f1", 1)),
        ((50, 48, 2), False, ("macro_f1", 1)),
    ],
)
def test_unbalanced_classes_are_judged_by_f1(sizes, has_order, expected):
    targets = np.repeat(np.arange(len(sizes)), sizes)
    kind = Classes("", tuple("abcde"[: len(sizes)]), has_order).with_rare_positive(targets)
    assert (kind.suited_metric(targets), kind.positive) == expected


def draw(rng, count):
    is_positive = rng.random(count) < 0.05
    return is_positive, 1 / (1 + np.exp(5 - 2.5 * is_positive - rng.normal(size=count)))


def plain_best(is_positive, probabilities):
    precision, recall, thresholds = standard.precision_recall_curve(is_positive, probabilities)
    return thresholds[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]


@pytest.mark.parametrize("dev_size", [150, 5000])
def test_a_threshold_does_as_well_on_new_examples_as_the_plain_best(dev_size):
    rng = np.random.default_rng(0)
    is_positive, probabilities = draw(rng, 20_000)

    def f1(threshold):
        said = probabilities >= threshold
        return 2 * (said & is_positive).sum() / (said.sum() + is_positive.sum())

    devs = [draw(rng, dev_size) for _ in range(6000 // dev_size + 4)]
    ours = np.mean([f1(best_threshold(*dev, is_macro=False)) for dev in devs])
    assert f1(0.5) + 0.4 < np.mean([f1(plain_best(*dev)) for dev in devs]) - 0.005 < ours


@pytest.mark.parametrize(
    ("is_positive", "probabilities"), [([0, 0], [0.1, 0.9]), ([0, 1], [0.3, 0.3]), ([0, 1], [0, 1])]
)
def test_a_threshold_with_little_to_go_by_is_near_one_half(is_positive, probabilities):
    found = best_threshold(np.array(is_positive, bool), np.array(probabilities, float), True)
    assert 0.4 < found < 0.6
