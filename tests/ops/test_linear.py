import pytest
import torch
import torch.nn.functional as F

from minbert_fast.ops._linear import linear
from tests.backends import BF16, FP32
from tests.ops.oracle import assert_matches, summed


def joined(x, *parameters):
    return linear(x, parameters[::2], parameters[1::2])


def formula(x, *parameters):
    return torch.cat(
        [x @ w.T + b for w, b in zip(parameters[::2], parameters[1::2], strict=True)], 1
    )


@pytest.mark.parametrize("parts", [1, 3])
def test_on_every_back_end(target, parts):
    parameters = [target.randn(*shape) for shape in [(24, 40), (24,)] * parts]
    assert_matches(joined, formula, [target.randn(19, 40), *parameters])


@pytest.mark.parametrize("rows", [[], [18], [0, 7, 8], list(range(12))])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_gradient_that_is_zero_but_for_some_rows(target, rows, sign):
    def backward(out):
        grad = torch.zeros_like(out)
        grad[rows, -3:] = sign
        out.backward(grad)

    inputs = [target.randn(*shape) for shape in [(19, 40), (24, 40), (24,)]]
    assert_matches(joined, formula, inputs, backward)


def test_a_nan_in_a_gradient_of_few_rows_is_not_skipped():
    x, weight = (torch.ones(n, 5, requires_grad=True) for n in (9, 4))
    grad = torch.zeros(9, 4)
    grad[1, 2], grad[3, 1] = 1, torch.nan
    linear(x, [weight]).backward(grad)
    assert x.grad[3].isnan().all() and weight.grad[1].isnan().all()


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


def test_mixed_types_without_autocast_are_an_error():
    with pytest.raises(RuntimeError, match="same dtype"):
        linear(torch.ones(3, 5, dtype=FP32), [torch.ones(4, 5, dtype=BF16)])
