import pytest
import torch

from minbert_fast.ops._rotary import rotary
from tests.ops.oracle import assert_matches, random_gradient, summed, transposed_gradient


def formula(qkv, angles):
    angles = torch.cat([angles, angles], 1)[:, None]
    cosines, sines, half = angles.cos().to(qkv), angles.sin().to(qkv), qkv.shape[3] // 2

    def turned(x):
        return x * cosines + torch.cat([-x[..., half:], x[..., :half]], -1) * sines

    return torch.stack([turned(qkv[:, 0]), turned(qkv[:, 1]), qkv[:, 2]], 1)


def check(qkv, backward=random_gradient):
    angles = 7 * torch.rand(len(qkv), qkv.shape[3] // 2, dtype=torch.float64).to(qkv.device)
    turns = angles.cos().float(), angles.sin().float()
    assert_matches(lambda x: rotary(x, *turns), lambda x: formula(x, angles), [qkv], backward)


@pytest.mark.parametrize("shape", [(1, 3, 1, 2), (17, 3, 3, 26), (35, 3, 2, 64), (5, 3, 1, 128)])
def test_shapes(target, shape):
    check(target.randn(*shape))


@pytest.mark.parametrize("backward", [summed, transposed_gradient])
def test_strided_input_and_gradient(target, backward):
    check(target.randn(2, 3, 20, 32).permute(2, 1, 0, 3)[..., ::2], backward)


def test_bad_arguments():
    with pytest.raises(ValueError, match="an even size"):
        rotary(torch.zeros(4, 3, 2, 7), *torch.zeros(2, 4, 3))
    with pytest.raises(ValueError, match=r"must be \[4, 4\]; got \[3, 4\]"):
        rotary(torch.zeros(4, 3, 2, 8), *torch.zeros(2, 3, 4))
