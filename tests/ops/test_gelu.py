import pytest
import torch

from minbert_fast import ops
from tests.ops.oracle import assert_matches, summed, transposed_gradient


def formula(x, bias):
    z = x + bias
    return z * (1 + torch.erf(z / 2**0.5)) / 2


@pytest.mark.parametrize("shape", [(1, 1), (17, 26), (35, 3072), (2, 3, 300)])
def test_shapes(target, shape):
    assert_matches(ops.bias_gelu, formula, [target.randn(*shape) * 2, target.randn(shape[-1])])


@pytest.mark.parametrize("backward", [summed, transposed_gradient])
def test_strided_inputs_and_gradient(target, backward):
    inputs = [target.randn(40, 9).T, target.randn(80)[::2]]
    assert_matches(ops.bias_gelu, formula, inputs, backward)


def test_is_the_erf_form_not_the_tanh_form(target):
    x = torch.linspace(-4, 0, 1024).to(target.device, target.dtype).view(4, 256)
    assert_matches(ops.bias_gelu, formula, [x, torch.zeros_like(x[0])])


def test_extreme_values(target):
    x = torch.tensor([-6e4, -40, 0, 40, 6e4, float("nan")]).to(target.device, target.dtype)
    x.requires_grad_()
    out = ops.bias_gelu(x, torch.zeros_like(x))
    out.sum().backward()
    torch.testing.assert_close(out, x.relu(), equal_nan=True)
    assert x.grad[:5].tolist() == pytest.approx([0, 0, 0.5, 1, 1], abs=1e-6)
