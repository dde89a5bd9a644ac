"""Poolings and heads against values worked out by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.models.bert.modeling_bert import BertPooler

from minbert_fast.model.heads import HEADS, HeadShape
from minbert_fast.model.pooling import POOLINGS

U, V = torch.tensor([[3.0, 4.0]]), torch.tensor([[-4.0, 0.0]])  # Their cosine is -0.6.


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ("cls", [1, -2, -5, -6]),
        ("mean", [2, -3, -5, -6]),
        ("max", [4, 0, -5, -6]),
        ("pooler", [math.tanh(x) for x in (0.1, -0.2, -0.5, -0.6)]),
    ],
)
def test_pooling(pooling, expected):
    pooler = BertPooler(SimpleNamespace(hidden_size=2))
    pooler.dense.load_state_dict({"weight": torch.eye(2) / 10, "bias": torch.zeros(2)})
    states = torch.tensor([[1.0, -2], [4, 0], [1, -7], [-5, -6]])
    pooled = POOLINGS[pooling](SimpleNamespace(pooler=pooler), states, torch.tensor([0, 3, 4]))
    assert pooled.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "vectors", "features"),
    [
        ("linear", [U], [3, 4]),
        ("cross-encoder", [U], [3, 4]),
        ("concatenation", [U, V], [3, 4, -4, 0]),
        ("sbert", [U, V], [3, 4, -4, 0, 7, 4, -0.6]),
        ("difference-product", [U, V], [7, 4, -12, 0]),
    ],
)
def test_a_linear_layer_over_features(name, vectors, features):
    head = HEADS[name](HeadShape(width=2, outputs=len(features), top_score=None))
    identity = {"weight": torch.eye(len(features)), "bias": torch.ones(len(features))}
    head.output.load_state_dict(identity)
    assert head(*vectors)[0].tolist() == pytest.approx([each + 1 for each in features])


def test_a_hidden_layer():
    head = HEADS["linear"](HeadShape(2, 1, None, hidden=(1,)))
    head.hidden[0].load_state_dict({"weight": torch.tensor([[1.0, -1]]), "bias": torch.zeros(1)})
    head.output.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.ones(1)})
    assert head(U).item() == pytest.approx(2 * -0.158655 + 1, abs=1e-5)  # GELU(-1) = -Phi(-1)


def test_dropout_acts_only_in_training():
    head, x = HEADS["linear"](HeadShape(64, 1, None, dropout=0.5)), torch.ones(2, 64)
    assert head.train()(x).diff(dim=0).abs() > 1e-4
    assert head.eval()(x).diff(dim=0).abs() < 1e-6


@pytest.mark.parametrize(
    ("name", "v", "top_score", "expected"),
    [
        ("cosine", V, 5, 1.0),
        ("cosine", -V, 5, 4.0),
        ("cosine", -V, None, math.log(0.8 / 0.2)),
        ("relu-cosine", V, 5, 0.0),
        ("relu-cosine", -V, 5, 3.0),
        ("dot-product", V, 5, -12.0),
    ],
)
def test_heads_without_weights(name, v, top_score, expected):
    assert HEADS[name](HeadShape(2, 1, top_score))(U, v).item() == pytest.approx(expected)


def test_a_cosine_logit_is_finite_for_equal_texts():
    u = U.clone().requires_grad_()
    logit = HEADS["cosine"](HeadShape(2, 1, None))(u, U)
    assert logit.isfinite() and torch.autograd.grad(logit, u)[0].isfinite().all()
