import pytest
import torch

from minbert_fast import ops
from tests.ops.oracle import (
    assert_matches,
    dropout_factors,
    random_gradient,
    summed,
    transposed_gradient,
)


def formula(qkv, lengths, rate):
    heads, head_size = qkv.shape[2:]
    contexts, first = [], 0
    for sequence in qkv.split(lengths):
        q, k, v = sequence.unbind(1)
        weights = (torch.einsum("qhd,khd->qhk", q, k) / head_size**0.5).softmax(-1)
        rows = torch.arange(first * heads, (first + len(q)) * heads).view(len(q), heads)
        weights = weights * dropout_factors(rate, rows, len(q), qkv)
        contexts.append(torch.einsum("qhk,khd->qhd", weights, v))
        first += len(q)
    return torch.cat(contexts)


def check(qkv, lengths, rate, backward=random_gradient):
    packing = ops.Packing(lengths, qkv.device)
    assert_matches(
        lambda qkv: ops.attention(qkv, packing, dropout=rate),
        lambda qkv: formula(qkv, lengths, rate),
        [qkv],
        backward,
    )


@pytest.mark.parametrize("head_size", [8, 26, 32, 64, 96, 128])
def test_head_sizes_and_lengths(target, head_size):
    lengths, heads = [1, 17, 65, 129, 512], 2
    if target.interpreted:
        # The interpreter takes many seconds over 512 tokens, so it does that at one head size.
        lengths, heads = lengths if head_size == 64 else lengths[:-1], 1
    check(target.randn(sum(lengths), 3, heads, head_size), lengths, rate=0.1)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_several_heads_and_an_empty_sequence(target, rate):
    check(target.randn(42, 3, 3, 16), [5, 0, 33, 4], rate)


@pytest.mark.parametrize("backward", [summed, transposed_gradient])
def test_strided_input_and_gradient(target, backward):
    check(target.randn(2, 3, 20, 32).permute(2, 1, 0, 3)[..., ::2], [3, 17], 0.1, backward)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_too_large_to_exponentiate(target, sign):
    qkv = target.randn(70, 3, 1, 16)
    qkv[:, 0] += 6
    qkv[:, 1] += 6 * sign
    check(qkv, [70], rate=0.0)


def test_a_nan_stays_in_its_sequence(target):
    qkv = target.randn(9, 3, 2, 8)
    qkv[4, 1] = float("nan")
    out = ops.attention(qkv, ops.Packing([3, 2, 4], target.device))
    assert out.isnan().flatten(1).all(1).tolist() == [False] * 3 + [True] * 2 + [False] * 4
    assert out[:3].isfinite().all() and out[5:].isfinite().all()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(target, lengths):
    qkv = target.randn(0, 3, 2, 8).requires_grad_()
    ops.attention(qkv, ops.Packing(lengths, target.device), dropout=0.1).sum().backward()
    assert qkv.grad.shape == qkv.shape


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 2, 2, 8), {}, r"\[tokens, 3, heads, head_size\]"),
        ((4, 3, 2, 129), {}, "from 1 to 128; got 129"),
        ((5, 3, 2, 8), {}, "has 4 tokens, but qkv has 5"),
        ((4, 3, 2, 8), {"dropout": 1.5}, "dropout must be from 0 to 1"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(torch.zeros(shape), ops.Packing([1, 3]), **options)


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="negative"):
        ops.Packing([5, -1])
