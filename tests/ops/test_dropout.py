"""Reads each kernel's mask back from its output, and checks it as a random mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from minbert_fast import ops
from minbert_fast.ops import dropout

RATE = 0.25


def attention_mask(target, rate=RATE):
    # Equal scores and one-hot values put key j's weight in column j.
    qkv = torch.zeros(2, 32, 3, 2, 32)
    qkv[:, :, 2] = torch.eye(32)[:, None]
    qkv = qkv.flatten(0, 1).to(target.device, target.dtype)
    out = ops.attention(qkv, ops.Packing([32, 32], target.device), dropout=rate)
    return out.flatten(0, 1) != 0


def residual_mask(target, rate=RATE):
    x, residual = target.randn(64, 64).requires_grad_(), target.randn(64, 64)
    out = ops.add_layer_norm(x, residual[0], residual, residual[1], residual[2], dropout=rate)
    out.backward(target.randn(64, 64))
    return x.grad != 0


def embedding_mask(target, rate=RATE):
    ids, table = torch.zeros(64, dtype=torch.long, device=target.device), target.randn(1, 64)
    weight, bias = torch.zeros_like(table[0]), torch.ones_like(table[0])
    return ops.embedding_layer_norm([ids] * 3, [table] * 3, weight, bias, dropout=rate) != 0


MASKS = pytest.mark.parametrize("draw", [attention_mask, residual_mask, embedding_mask])


@MASKS
def test_rate_and_distinct_rows_heads_and_calls(target, draw):
    masks = torch.cat([draw(target), draw(target)])
    standard_error = (RATE * (1 - RATE) / masks.numel()) ** 0.5
    assert 1 - masks.float().mean().item() == pytest.approx(RATE, abs=4 * standard_error)
    assert len(masks.cpu().unique(dim=0)) == len(masks)


@MASKS
def test_a_seed_fixes_the_mask(target, draw):
    torch.manual_seed(3)
    first = draw(target)
    torch.manual_seed(3)
    assert torch.equal(draw(target), first)


@MASKS
def test_a_rate_of_one_drops_everything(target, draw):
    assert not draw(target, 1.0).any()


def test_activation_checkpointing_replays_the_mask(target):
    qkv, packing = target.randn(20, 3, 2, 8), ops.Packing([20], target.device)

    def gradient(call):
        torch.manual_seed(3)
        leaf = qkv.clone().requires_grad_()
        call(lambda x: ops.attention(x * 2, packing, dropout=0.5), leaf).square().sum().backward()
        return leaf.grad

    replayed = gradient(lambda function, x: checkpoint(function, x, use_reentrant=False))
    assert torch.equal(replayed, gradient(lambda function, x: function(x)))


def test_the_hash_has_no_structure():
    def standardised(seed):
        kept = dropout.keep_mask(torch.tensor(seed), 0.1, torch.arange(1024), 1024)
        return (kept.double() - 0.9) / 0.3

    mask = standardised(12345)
    neighbours = [mask.roll(shift, axis) for axis in (0, 1) for shift in (1, 2, 12, 16, 64)]
    for other in (*neighbours, standardised(12346), standardised(12345 + 2**32), 1.0):
        assert abs((mask * other).mean()) * 1024 < 4
    for axis in (0, 1):
        assert (mask.sum(axis) / 32).std().item() == pytest.approx(1, abs=0.1)
