"""Our own floating-point products, on every unit."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from minbert_fast.ops import _linear, gradient_norms
from minbert_fast.ops._linear import feed_forward, linear
from tests.backends import BF16, FP32
from tests.ops.oracle import assert_matches
from tests.ops.units import every_unit, using


@pytest.fixture(scope="module", params=list(every_unit(FP32, BF16)))
def precision(request):
    unit, dtype = request.param
    with using(unit):
        yield dtype


def our_product(x, weights, precision, biases=()):
    with torch.autocast("cpu", BF16, enabled=precision == BF16):
        return linear(x, weights, biases)


def integers(*shape, dtype=FP32):
    """Their products and sums are exact, so any misplaced element shows."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_()


@given(*[st.integers(1, 110)] * 3, st.integers(1, 3), *[st.sampled_from([FP32, BF16])] * 2)
@example(2100, 33, 100, 3, FP32, FP32)  # Several blocks of rows; in the gradient, several slabs.
@example(9, 2081, 1100, 1, BF16, BF16)
def test_every_shape_is_exact(precision, tokens, width, outputs, parts, x_dtype, weight_dtype):
    torch.manual_seed(0)
    if precision == FP32:
        x_dtype = weight_dtype = FP32
    x = integers(tokens, width, dtype=x_dtype)
    weights = [integers(outputs, width, dtype=weight_dtype) for _ in range(parts)]
    biases = [integers(outputs, dtype=weight_dtype) for _ in range(parts)]
    grad = integers(tokens, parts * outputs, dtype=precision).detach()
    out = our_product(x, weights, precision, biases)
    exact = x.double() @ torch.cat(weights).double().T + torch.cat(biases)
    assert "minbert_linear" in out.grad_fn.name()
    assert torch.equal(out, exact.to(precision))
    actual = torch.autograd.grad(out, [x, *weights], grad)
    expected = torch.autograd.grad(exact, [x, *weights], grad.double())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_operands_round_as_autocast_rounds_them(precision):
    weight = torch.randn(50, 64)
    # Three times, so that rounding the result alone would not do.
    out = our_product(3 * torch.eye(64), [weight], precision)
    assert torch.equal(out, 3 * weight.T.to(precision))


def test_long_sums_are_as_accurate_as_torchs(precision):
    x, weight = torch.randn(2, 64, 3072).to(precision)
    exact = x.double() @ weight.double().T
    ours, torchs = our_product(x, [weight], precision), x @ weight.T
    assert (ours - exact).norm() < 2 * (torchs - exact).norm()


def test_results_do_not_depend_on_the_number_of_threads(precision):
    x, weight = torch.randn(300, 1500).to(precision), torch.randn(100, 1500).to(precision)
    threads = torch.get_num_threads()
    try:
        outcomes = [torch.set_num_threads(count) or linear(x, [weight]) for count in (1, 5)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*outcomes)


@pytest.mark.parametrize("rows_in_use", [range(70), [3, 40]], ids=["all rows", "few rows"])
def test_gelu_between_two_products(precision, rows_in_use):
    def formula(x, first, bias, second):
        return F.gelu(F.linear(x, first, bias)) @ second.T

    def backward(out):
        grad = torch.zeros_like(out)
        grad[rows_in_use] = torch.linspace(-1, 1, out.shape[1]).bfloat16().to(out)
        out.backward(grad)

    shapes = (70, 45), (1100, 45), (1100,), (50, 1100)
    inputs = [(torch.randn(shape) / 2).to(precision) for shape in shapes]
    assert_matches(feed_forward, formula, inputs, backward)


def test_gelus_output_is_not_kept(precision):
    inputs, kept = [integers(*x, dtype=precision) for x in ((5, 8), (30, 8), (30,), (8, 30))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape), lambda x: x):
        feed_forward(*inputs)
    assert kept.count((5, 30)) == 1


@pytest.mark.parametrize("width", [7, 130])
def test_a_weight_gradient_comes_with_its_sum_of_squares(precision, width):
    weights = [integers(37, width) for _ in range(3)]
    with gradient_norms.noting() as notes:
        our_product(integers(9, width), weights, precision).backward(integers(9, 111).to(precision))
    grads = [weight.grad for weight in weights]
    assert notes.split(grads) == (torch.cat(grads).double().square().sum(), [])


def test_the_ops_are_registered_correctly(precision):
    x, weights = integers(6, 8), [integers(4, 8) for _ in range(3)]
    grad, plain = torch.randn(6, 12).to(precision), [weight.detach() for weight in weights]
    for op, arguments in [
        (_linear._forward, (x, precision, True, integers(12), *weights)),
        (_linear.gradients, (grad, x.detach(), plain, FP32, precision, x.detach())),
        (_linear.gradients, (grad, None, plain, None, precision, None)),
    ]:
        assert set(torch.library.opcheck(op.registered, arguments).values()) == {"SUCCESS"}
