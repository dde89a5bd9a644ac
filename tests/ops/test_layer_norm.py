from functools import partial

import pytest
import torch

from minbert_fast import ops
from tests.ops.oracle import assert_matches, dropout_factors, summed, transposed_gradient

SHAPES = [(1, 8), (17, 26), (67, 768), (9, 1031)]


def formula(x, weight, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def fused_formula(x, x_bias, residual, weight, bias, rate):
    rows = torch.arange(x[..., 0].numel()).view(x.shape[:-1])
    dropped = (x + x_bias) * dropout_factors(rate, rows, x.shape[-1], x)
    return formula(dropped + residual, weight, bias)


def fused_inputs(target, *shape):
    width = shape[-1]
    return [target.randn(*each) for each in (shape, [width], shape, [width], [width])]


def check_fused(inputs, rate, **options):
    kernel = partial(ops.add_layer_norm, dropout=rate)
    assert_matches(kernel, partial(fused_formula, rate=rate), inputs, **options)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 3, 40), (2, 8192)])
def test_alone(target, shape):
    inputs = [target.randn(*shape), target.randn(shape[-1]), target.randn(shape[-1])]
    assert_matches(ops.layer_norm, formula, inputs)


def test_without_a_bias(target):
    kernel, plain = partial(ops.layer_norm, bias=None), partial(formula, bias=0)
    assert_matches(kernel, plain, [target.randn(17, 26), target.randn(26)])


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 3, 40)])
def test_fused(target, shape, rate):
    check_fused(fused_inputs(target, *shape), rate)


@pytest.mark.parametrize("backward", [summed, transposed_gradient])
def test_strided_inputs_and_gradient(target, backward):
    check_fused([x[..., ::2] for x in fused_inputs(target, 11, 96)], 0.1, backward=backward)


def test_every_second_element(target):
    x = torch.tensor([1, 99, 2, 99, 3, 99, 4, 99]).to(target.device, target.dtype)[::2]
    out = ops.layer_norm(x, torch.ones_like(x), torch.zeros_like(x))
    expected = torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416])
    torch.testing.assert_close(out.cpu(), expected.to(target.dtype), atol=5e-5, rtol=0)


def test_a_large_mean_does_not_swamp_the_variance(target):
    inputs = [target.randn(64, 64) + 200, target.randn(64), target.randn(64)]
    assert_matches(ops.layer_norm, formula, inputs)


@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_eps(target, eps):
    inputs = [target.randn(5, 24), target.randn(24), target.randn(24)]
    assert_matches(partial(ops.layer_norm, eps=eps), partial(formula, eps=eps), inputs)


def test_autocast_mix_keeps_the_residual_in_fp32(target):
    x, *rest = fused_inputs(target, 9, 48)
    inputs = [x, *(each.float() for each in rest)]
    assert ops.add_layer_norm(*inputs).dtype == torch.float32
    check_fused(inputs, 0.1)


def test_no_rows(target):
    inputs = [x.requires_grad_() for x in fused_inputs(target, 0, 8)]
    ops.add_layer_norm(*inputs, dropout=0.1).sum().backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in inputs)


def test_bad_arguments():
    x, vector = torch.zeros(3, 8), torch.zeros(8)
    with pytest.raises(ValueError, match=r"weight must have shape \[8\]; got \[4\]"):
        ops.layer_norm(x, vector[:4], vector)
    with pytest.raises(ValueError, match=r"residual must have shape \[3, 8\]"):
        ops.add_layer_norm(x, vector, x[:2], vector, vector)
    with pytest.raises(ValueError, match="share a device"):
        ops.layer_norm(x, vector.to("meta"), vector)
    with pytest.raises(ValueError, match="up to 8192 columns"):
        ops.layer_norm(*[torch.zeros(8193)] * 3)
