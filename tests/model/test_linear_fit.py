import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from minbert_fast.model import linear_fit


@pytest.fixture
def problem():
    """Correlated features of unlike sizes around a large offset, as an encoder's are."""
    latent = torch.randn(2300, 20)
    features = latent @ (torch.randn(20, 20) * torch.logspace(-1.5, 0.5, 20)) + 10
    return features, (latent @ torch.randn(20, 4) + torch.randn(2300, 4)).argmax(1)


def fit(features, labels):
    return linear_fit.fit_linear(
        features, 4, lambda x: F.cross_entropy(x, labels, reduction="none")
    )


def test_at_one_penalty_it_is_scikit_learns_regression(problem, monkeypatch):
    features, labels = (each[:300] for each in problem)
    monkeypatch.setattr(linear_fit, "_FREEDOMS", [10.0])
    scaled = (centred := features - features.mean(0)) / centred.square().sum(1).mean().sqrt()
    expected = LogisticRegression(C=10, tol=1e-8).fit(scaled.double(), labels).predict_proba(scaled)
    np.testing.assert_allclose(
        F.linear(features, *fit(features, labels)).softmax(1), expected, atol=0.01
    )


def test_it_learns_what_is_there_and_no_noise(problem):
    features, labels = problem

    def loss_on_new_rows(labels):
        layer = fit(features[:300], labels[:300])
        return F.cross_entropy(F.linear(features[300:], *layer), labels[300:])

    assert loss_on_new_rows(labels) < 0.5 * np.log(4)
    assert loss_on_new_rows(torch.randint(4, labels.shape)) < 1.02 * np.log(4)


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_few_equal_rows_give_finite_weights(rows):
    assert all(x.isfinite().all() for x in fit(torch.ones(rows, 5), torch.arange(rows) % 3))
