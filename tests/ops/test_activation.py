from functools import partial

import pytest
import torch

from minbert_fast import ops
from minbert_fast.ops._activation import bias_activation, gate
from minbert_fast.ops.abi import ACTIVATIONS
from tests.ops.oracle import assert_matches, dropout_factors, summed, transposed_gradient


def activated(z, activation):
    if activation == "relu":
        return torch.where(z > 0, z, 0)
    if activation == "gelu_tanh":
        return z * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2
    return z * (1 + torch.erf(z / 2**0.5)) / 2


def formula(x, bias, activation="gelu"):
    return activated(x + bias, activation)


def gate_formula(x, activation, rate):
    a, b = x.chunk(2, 1)
    return activated(a, activation) * b * dropout_factors(rate, torch.arange(len(x)), a.shape[1], x)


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


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_values(target, activation):
    x = torch.tensor([-6e4, -40, 0, 40, 6e4, float("nan")]).to(target.device, target.dtype)
    x.requires_grad_()
    out = bias_activation(x, torch.zeros_like(x), activation)
    out.sum().backward()
    torch.testing.assert_close(out, x.relu(), equal_nan=True)
    at_zero = 0 if activation == "relu" else 0.5
    assert x.grad[:5].tolist() == pytest.approx([0, 0, at_zero, 1, 1], abs=1e-6)


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu"])
def test_the_other_activations(target, activation):
    kernel, plain = (partial(f, activation=activation) for f in (bias_activation, formula))
    assert_matches(kernel, plain, [target.randn(19, 300) * 2, target.randn(300)])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("shape", "rate"), [((1, 2), 0.0), ((17, 52), 0.2), ((35, 600), 0.1)])
def test_the_gate(target, activation, shape, rate):
    kernel = partial(gate, activation=activation, dropout=rate)
    plain = partial(gate_formula, activation=activation, rate=rate)
    assert_matches(kernel, plain, [target.randn(*shape) * 2])


def test_a_strided_gate_and_gradient(target):
    kernel = partial(gate, activation="gelu", dropout=0.1)
    plain = partial(gate_formula, activation="gelu", rate=0.1)
    assert_matches(kernel, plain, [target.randn(40, 9).T], transposed_gradient)


def test_a_gate_needs_two_halves():
    with pytest.raises(ValueError, match=r"2 \* width\]; got \[2, 5\]"):
        gate(torch.zeros(2, 5), "gelu")
