"""A sum of squares from a product counts only while the gradient is as the product wrote it."""

import pytest
import torch

from minbert_fast.ops import gradient_norms
from minbert_fast.ops._linear import linear
from minbert_fast.ops.products import own_unit


def once(loss, weights):
    loss().backward()


def accumulated(loss, weights):
    loss().backward()
    loss().backward()


def used_twice(loss, weights):
    (loss() + loss()).backward()


def penalised(loss, weights):
    (loss() + weights[1].square().sum()).backward()


def partly_frozen(loss, weights):
    weights[2].requires_grad_(False)
    loss().backward()


def scaled_by_a_hook(loss, weights):
    weights[0].register_hook(lambda grad: grad.mul_(3))
    loss().backward()


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    "backward", [once, accumulated, used_twice, penalised, partly_frozen, scaled_by_a_hook]
)
def test_the_total_is_always_right(backward, parts):
    if own_unit(torch.int8) is None:
        pytest.skip("this processor has no int8 kernel")
    # Large enough to come from the pool, whose addresses are used again.
    x, weights = torch.randn(9, 200), [torch.randn(200, 200, requires_grad=True) for _ in range(3)]

    def loss():
        groups = [weights] if parts == 3 else [[weight] for weight in weights]
        return sum(linear(x, group, int8=True).float().square().sum() for group in groups)

    with gradient_norms.noting() as notes:
        backward(loss, weights)
    grads = [weight.grad for weight in weights if weight.grad is not None]
    noted, others = notes.split(grads)
    total = noted + sum(float(grad.double().square().sum()) for grad in others)
    assert total == pytest.approx(float(torch.cat(grads).double().square().sum()), rel=1e-6)
    assert backward is not once or not others
