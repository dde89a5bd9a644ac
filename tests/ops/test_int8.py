"""The int8 reference against floating point, and every unit against that reference, bit for bit."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from minbert_fast.errors import FallbackWarning
from minbert_fast.ops import int8
from minbert_fast.ops._activation import bias_gelu
from minbert_fast.ops._linear import feed_forward, linear
from minbert_fast.ops.cpu import units
from minbert_fast.ops.cpu.product import Operand, multiply
from tests.backends import BF16, FP32
from tests.ops.units import every_unit, using

# Rounding to a 32nd of a line's root mean square errs by 0.9%. A product has two such operands.
ROUNDING = 0.02


@pytest.fixture(scope="module", params=list(every_unit(torch.int8)))
def unit(request):
    with using(unit := request.param[0]):
        yield unit


def error(actual, exact):
    return float((actual.detach().double() - exact).norm() / exact.norm())


def three_products(x, weights, biases, grad):
    leaves = [each.clone().requires_grad_() for each in (x, *weights)]
    out = linear(leaves[0], leaves[1:], biases, int8=True)
    grad_x, *grad_weights = torch.autograd.grad(out, leaves, grad)
    return out, grad_x, torch.cat(grad_weights)


def by_reference(x, weights, biases, grad, is_narrow):
    weight = torch.cat(weights)
    return (
        (int8.product(x, weight, True, is_narrow) + torch.cat(biases)).to(BF16),
        int8.product(grad, weight.T, False, is_narrow).to(x.dtype),
        int8.product(grad.T, x.T, False, is_narrow).to(weight.dtype),
    )


def kernel(unit, left, right, spared):
    """In fp32, where a sum that is off by one shows."""
    out = torch.full((len(left), len(right)), 7.0)
    second = Operand([right]) if spared else Operand([right.T.contiguous()], transposed=True)
    multiply(unit, torch.int8, Operand([left]), second, out)
    return out


def assert_is_the_reference(unit, left, right):
    for spared in (False, True):
        expected = int8.product(left, right, spared, unit.is_narrow)
        actual = kernel(unit, left, right, spared)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("depth", range(32, 1025, 32))
def test_the_rotation_is_orthogonal(depth):
    rotation = int8.rotate(torch.eye(depth))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(depth))


@pytest.mark.parametrize("depth", [384, 768, 1024])
def test_the_rotation_spreads_an_outlier_and_a_mean(depth):
    assert int8.rotate(torch.eye(depth)).abs().max() < 1.2 / depth**0.5
    assert int8.rotate(torch.ones(1, depth)).abs().max() < 4


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("depth", [20, 768, 3000])
def test_the_reference_is_near_the_product(depth, is_narrow):
    left, right = torch.randn(2, 50, depth)
    left[:, 5] *= 30
    left *= torch.logspace(-20, 20, 50)[:, None]
    exact, actual = left.double() @ right.double().T, int8.product(left, right, False, is_narrow)
    assert max(map(error, actual, exact)) < 2 * ROUNDING


def test_two_huge_elements_leave_the_others_their_precision():
    left, right = torch.randn(2, 50, 768)
    left[:, [308, 381]], right[:, [308, 381]] = 1e4, 0
    exact = left.double() @ right.double().T
    assert error(int8.product(left, right, spared=True), exact) < ROUNDING
    assert error(int8.product(left, right, spared=False), exact) > 1


@given(*[st.integers(1, 110)] * 3, st.integers(1, 3), *[st.sampled_from([FP32, BF16])] * 2)
@example(1100, 33, 50, 3, FP32, FP32)  # In the gradient, several slabs.
@example(9, 2081, 350, 3, BF16, BF16)  # A slab that spans Q, K and V.
def test_all_three_products_on_every_shape(
    unit, tokens, width, outputs, parts, x_dtype, weight_dtype
):
    torch.manual_seed(0)
    inputs = (
        torch.randn(tokens, width).to(x_dtype),
        list(torch.randn(parts, outputs, width).to(weight_dtype)),
        list(torch.randn(parts, outputs)),
        torch.randn(tokens, parts * outputs).to(BF16),
    )
    expected = by_reference(*inputs, unit.is_narrow)
    torch.testing.assert_close(three_products(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("depth", [1, 96, 992, 1024])
def test_lines_of_zeros_and_of_every_size(unit, depth):
    left, right = torch.randn(40, depth), torch.randn(30, depth)
    left *= torch.logspace(-44, 30, 40)[:, None]
    left[7], right[3], left[30, 0], right[4, -1] = 0, 0, 1e30, 1e5
    assert_is_the_reference(unit, left, right)
    assert not kernel(unit, left, right, True)[7].any()


def test_the_largest_sums_do_not_overflow(unit):
    """Each line rotates to a run of equal elements, and meets itself and its negative."""
    runs = [
        torch.arange(1024).roll(start) < size for size in (1, 2, 4, 16, 1024) for start in (0, 1)
    ]
    lines = torch.stack(runs).float() @ int8.rotate(torch.eye(1024)).T
    assert_is_the_reference(unit, *[torch.cat([lines, -lines])] * 2)


@pytest.mark.parametrize("spared", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_line_alone(unit, value, spared):
    left, right = torch.randn(20, 1100), torch.randn(30, 1100)
    expected = int8.product(left, right, spared, unit.is_narrow)
    left[3, 1099] = right[17, 5] = value
    expected[3] = expected[:, 17] = torch.nan
    reference = int8.product(left, right, spared, unit.is_narrow)
    for actual in (kernel(unit, left, right, spared), reference):
        spoilt = actual.where(actual.isfinite(), torch.nan)
        torch.testing.assert_close(spoilt, expected, rtol=0, atol=0, equal_nan=True)


def test_many_rows_over_several_slabs(unit):
    assert_is_the_reference(unit, torch.randn(1100, 1030), torch.randn(20, 1030))


def test_a_row_depends_on_neither_its_batch_nor_the_threads(unit):
    left, right, threads = torch.randn(70, 300), torch.randn(200, 300), torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        together = kernel(unit, left, right, True)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together[41:42], kernel(unit, left[41:42], right, True))


def test_gelu_between_two_products(unit):
    def apart(x, first, bias, second):
        return linear(bias_gelu(linear(x, [first], int8=True), bias), [second], int8=True)

    def exact(x, first, bias, second):
        return torch.nn.functional.gelu(x @ first.T + bias) @ second.T

    def results(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad.to(out))

    inputs = [torch.randn(shape) / 3 for shape in ((70, 64), (300, 64), (300,), (50, 300))]
    grad = torch.randn(70, 50).to(BF16)
    fused = results(lambda *inputs: feed_forward(*inputs, int8=True), FP32)
    truths = results(exact, torch.float64)
    for ours, theirs, truth in zip(fused, results(apart, FP32), truths, strict=True):
        assert error(ours, truth.detach()) < 1.25 * error(theirs, truth.detach()) < 2 * ROUNDING


@pytest.mark.parametrize("cause", ["forced", "no kernel"])
def test_without_a_kernel_the_reference_runs(monkeypatch, cause):
    inputs = torch.randn(9, 40), [torch.randn(7, 40)], [torch.randn(7)], torch.randn(9, 7).to(BF16)
    if cause == "forced":
        monkeypatch.setenv("MINBERT_BACKEND", "reference")
        actual = three_products(*inputs)
    else:
        monkeypatch.setattr(units, "chosen", lambda _: None)
        with pytest.warns(FallbackWarning, match="this processor has no kernel"):
            actual = three_products(*inputs)
    torch.testing.assert_close(actual, by_reference(*inputs, False), rtol=0, atol=0)
