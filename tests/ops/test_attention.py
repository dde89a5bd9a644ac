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


def formula(qkv, lengths, rate, window=None, bias=None):
    heads, head_size = qkv.shape[2:]
    contexts, first = [], 0
    for sequence in qkv.split(lengths):
        q, k, v = sequence.unbind(1)
        scores = torch.einsum("qhd,khd->qhk", q, k) / head_size**0.5
        distances = (torch.arange(len(q))[:, None] - torch.arange(len(q))).to(qkv.device)
        if bias is not None:
            scores = scores + bias[:, bias.shape[1] // 2 + distances].transpose(0, 1)
        if window is not None:
            scores = scores.masked_fill(distances.abs()[:, None] > window, -torch.inf)
        weights = scores.softmax(-1)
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


@pytest.mark.parametrize("window", [1, 7, 64, 70])
def test_a_window(target, window):
    lengths = [1, 0, 90] if target.interpreted else [1, 17, 0, 66, 203]
    packing = ops.Packing(lengths, target.device)
    assert_matches(
        lambda qkv: ops.attention(qkv, packing, dropout=0.1, window=window),
        lambda qkv: formula(qkv, lengths, 0.1, window),
        [target.randn(sum(lengths), 3, 1 if target.interpreted else 2, 26)],
    )


def test_with_a_window_of_0_a_query_gets_its_own_value(target):
    qkv = target.randn(40, 3, 1, 8)
    out = ops.attention(qkv, ops.Packing([3, 37], target.device), window=0)
    torch.testing.assert_close(out, qkv[:, 2])


def test_a_window_skips_the_blocks_outside_it(target):
    """Were such a block computed and then masked, its values' NaN would spread."""
    if target.backend == "reference":
        pytest.skip("the reference holds all the scores")
    qkv = target.randn(300, 3, 1, 8)
    qkv[-1, 2] = torch.nan
    out = ops.attention(qkv.requires_grad_(), ops.Packing([300], target.device), window=5)
    out.backward(torch.ones_like(out))
    assert out[:192].isfinite().all() and qkv.grad[:128].isfinite().all() and out[-1].isnan().all()


@pytest.mark.parametrize(("window", "spare"), [(None, 0), (None, 6), (9, 0)])
def test_a_bias_and_its_gradient(target, window, spare):
    lengths = [1, 0, 40] if target.interpreted else [1, 17, 0, 33, 70]
    packing = ops.Packing(lengths, target.device)
    assert_matches(
        lambda qkv, bias: ops.attention(qkv, packing, dropout=0.1, window=window, bias=bias),
        lambda qkv, bias: formula(qkv, lengths, 0.1, window, bias),
        [target.randn(sum(lengths), 3, 2, 26), target.randn(2 * max(lengths) - 1 + spare, 2).T],
    )


def test_torchs_kernel_takes_a_window_and_a_bias(monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    lengths = [3, 0, 30]
    assert_matches(
        lambda qkv, bias: ops.attention(qkv, ops.Packing(lengths), window=4, bias=bias),
        lambda qkv, bias: formula(qkv, lengths, 0.0, 4, bias),
        [torch.randn(33, 3, 2, 8), torch.randn(2, 59)],
    )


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
        ((4, 3, 2, 8), {"window": -1}, "window cannot be negative"),
        ((4, 3, 2, 8), {"bias": torch.zeros(2, 3)}, "2, an odd number from 5 up"),
        ((4, 3, 2, 8), {"bias": torch.zeros(2, 6)}, "2, an odd number from 5 up"),
        ((4, 3, 2, 8), {"bias": torch.zeros(1, 5)}, "2, an odd number from 5 up"),
        ((4, 3, 2, 8), {"dropout": 1.5}, "dropout must be from 0 to 1"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(torch.zeros(shape), ops.Packing([1, 3]), **options)


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="negative"):
        ops.Packing([5, -1])
