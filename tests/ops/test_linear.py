import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from minbert_fast.ops import _linear
from minbert_fast.ops._linear import has_own_products, linear
from tests.backends import BF16, FP32
from tests.ops.oracle import assert_matches, summed

needs_own_products = pytest.mark.skipif(not has_own_products(), reason="needs AVX-512 bf16, no AMX")


def joined(x, *parameters):
    return linear(x, parameters[::2], parameters[1::2])


def formula(x, *parameters):
    return torch.cat(
        [x @ w.T + b for w, b in zip(parameters[::2], parameters[1::2], strict=True)], 1
    )


def integers(*shape, dtype):
    """Their products and sums are exact, so any misplaced element shows."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_()


@pytest.mark.parametrize("parts", [1, 3])
def test_on_every_back_end(target, parts):
    parameters = [target.randn(*shape) for shape in [(24, 40), (24,)] * parts]
    assert_matches(joined, formula, [target.randn(19, 40), *parameters])


@needs_own_products
@given(*[st.integers(1, 110)] * 3, st.integers(1, 3), *[st.sampled_from([FP32, BF16])] * 2)
@example(2100, 33, 100, 3, FP32, FP32)  # Several blocks of rows; in the gradient, several slabs.
@example(9, 2081, 1100, 1, BF16, BF16)
def test_every_shape_is_exact(tokens, width, outputs, parts, x_dtype, weight_dtype):
    torch.manual_seed(0)
    x = integers(tokens, width, dtype=x_dtype)
    weights = [integers(outputs, width, dtype=weight_dtype) for _ in range(parts)]
    grad = integers(tokens, parts * outputs, dtype=BF16).detach()
    with torch.autocast("cpu", BF16):
        out = linear(x, weights)
    exact = x.double() @ torch.cat(weights).double().T
    assert "minbert_linear" in out.grad_fn.name()
    assert torch.equal(out, exact.to(BF16))
    actual = torch.autograd.grad(out, [x, *weights], grad)
    expected = torch.autograd.grad(exact, [x, *weights], grad.double())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_own_products
def test_operands_round_as_autocast_rounds_them():
    weight = torch.randn(50, 64)
    with torch.autocast("cpu", BF16):
        assert torch.equal(linear(torch.eye(64), [weight]), weight.T.to(BF16))


def test_strided_inputs_and_gradient():
    x, weight, bias = torch.randn(40, 9).T, torch.randn(40, 7).T, torch.randn(14)[::2]
    assert_matches(joined, formula, [each.to(BF16) for each in (x, weight, bias)], summed)


def test_a_value_that_is_not_finite_stays_in_its_row():
    x, weight = torch.ones(3, 5, dtype=BF16), torch.ones(4, 5, dtype=BF16)
    x[1, 0] = torch.nan
    torch.testing.assert_close(linear(x, [weight]), F.linear(x, weight), equal_nan=True)


def test_a_weight_of_the_wrong_width_is_an_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.ones(3, 5, dtype=BF16), [torch.ones(4, 6, dtype=BF16)])


@needs_own_products
def test_results_do_not_depend_on_the_number_of_threads():
    x, weight = torch.randn(300, 1500).to(BF16), torch.randn(200, 1500).to(BF16)
    threads = torch.get_num_threads()
    try:
        outcomes = [torch.set_num_threads(count) or linear(x, [weight]) for count in (1, 5)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*outcomes)


@needs_own_products
def test_the_ops_are_registered_correctly():
    x, weights = integers(6, 8, dtype=FP32), [integers(4, 8, dtype=FP32) for _ in range(3)]
    grad = torch.randn(6, 12).to(BF16)
    for op, arguments in [
        (_linear._forward, (x, weights, integers(12, dtype=FP32))),
        (_linear._input_gradient, (grad, [weight.detach() for weight in weights], FP32)),
        (_linear._weight_gradient, (grad, x.detach(), FP32)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
