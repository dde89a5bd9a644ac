"""Losses against values worked out by hand."""

from math import e, log

import pytest
import torch

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds.one_label.losses import LOSSES
from minbert_fast.training.ranking import ranking_loss

LOGITS = [log(p) + 3 for p in (0.1, 0.2, 0.4, 0.25, 0.05)]


def value(name, task, outputs, target, **options):
    loss = LOSSES[name](BUILT_IN[task].kind, **options)
    return loss(torch.tensor([outputs]), torch.tensor([float(target)])).item()


def test_cross_entropy():
    assert value("cross-entropy", "sst", LOGITS, 3) == pytest.approx(log(4))


def test_the_sigmoid_form_caps_the_top_probability():
    certain = value("sigmoid-cross-entropy", "sst", [50.0, -50, -50, -50, -50], 0)
    assert certain == pytest.approx(-log(e / (e + 4)))
    assert e**-certain == pytest.approx(0.405, abs=5e-4)


def test_soft_targets_give_a_tenth_to_each_neighbour():
    inner = -(0.1 * log(0.2) + 0.8 * log(0.4) + 0.1 * log(0.25))
    assert value("soft-cross-entropy", "sst", LOGITS, 2) == pytest.approx(inner)
    outer = -(0.1 * log(0.25) + 0.9 * log(0.05))
    assert value("soft-cross-entropy", "sst", LOGITS, 4) == pytest.approx(outer)


@pytest.mark.parametrize(("target", "probability"), [(1, 0.75), (0, 0.25)])
def test_binary_cross_entropy(target, probability):
    loss = value("binary-cross-entropy", "quora", [log(3)], target)
    assert loss == pytest.approx(-log(probability))


def test_squared_error():
    assert value("squared-error", "sts", [1.5], 4) == 6.25


@pytest.mark.parametrize("exponent", [1.5, 2])
def test_ordinal_log_loss(exponent):
    expected = -(log(0.9) + log(0.6) + log(0.75) * 2**exponent + log(0.95) * 3**exponent)
    assert value("ordinal", "sst", LOGITS, 1, ordinal_exponent=exponent) == pytest.approx(expected)


def test_ordinal_log_loss_is_finite_when_sure_and_wrong():
    logits = torch.tensor([[1 - 1e-12, *[2.5e-13] * 4]]).log().requires_grad_()
    loss = LOSSES["ordinal"](BUILT_IN["sst"].kind)(logits, torch.tensor([4.0]))
    assert loss.item() == pytest.approx(-log(1e-12) * 4**1.5)
    gradient = torch.autograd.grad(loss, logits)[0]
    assert gradient[0].tolist() == pytest.approx([8, -2, -2, -2, -2])


@pytest.mark.parametrize(
    ("name", "task", "outputs", "expected"),
    [
        ("ordinal", "sst", [LOGITS], [2]),
        ("binary-cross-entropy", "quora", [[-0.1], [0.1]], [0, 1]),
        ("squared-error", "sts", [[2.25]], [2.25]),
        ("squared-error", "sst", [[-3.0], [2.6], [9.0]], [0, 3, 4]),
    ],
)
def test_predictions(name, task, outputs, expected):
    assert LOSSES[name](BUILT_IN[task].kind).predict(torch.tensor(outputs)).tolist() == expected


def test_ranking_loss_of_four_unit_vectors():
    losses = ranking_loss(torch.eye(4), 3 * torch.eye(4), torch.arange(8).view(4, 2), scale=1)
    assert losses.tolist() == pytest.approx([0.7437] * 4, abs=1e-4)


def test_ranking_loss_scales_the_cosines():
    positives = torch.tensor([[3.0, 4], [0, 1]])
    losses = ranking_loss(torch.eye(2), positives, torch.arange(4).view(2, 2), scale=5)
    assert losses.tolist() == pytest.approx([log(1 + e**-3), log(1 + e**-1)], abs=1e-6)


@pytest.mark.parametrize("text_ids", [[[0, 1], [0, 1]], [[0, 1], [1, 2]]])
def test_a_duplicate_is_no_negative(text_ids):
    vectors = torch.ones(2, 3)
    assert ranking_loss(vectors, vectors, torch.tensor(text_ids), scale=20).tolist() == [0, 0]
