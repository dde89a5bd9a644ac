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
