"""Attention with an online softmax. A program takes one tile of one head of one sequence.

In the backward pass half the programs go over queries and half over keys, so none needs atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.triton.dropout import drop, dropout_arguments
from minbert_fast.ops.triton.launch import Block, Pointer, Scalar, launch

# These change from batch to batch, or gain nothing from being known.
_UNSPECIALISED = ["tiles", "heads", "Seed", "threshold"]


def forward(
    qkv: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
) -> None:
    _launch(_forward, (qkv, out, stats), offsets, max_length, rate, seed)


def backward(
    grad: Tensor,
    qkv: Tensor,
    out: Tensor,
    stats: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    grad_qkv: Tensor,
) -> None:
    _launch(_backward, (qkv, out, grad, stats, grad_qkv), offsets, max_length, rate, seed, 2)


def _launch(
    kernel: Any,
    tensors: tuple[Tensor, ...],
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    programs_a_tile: int = 1,
) -> None:
    qkv = tensors[0]
    heads, head_size = qkv.shape[2:]
    # Sentences are short, so tiles are small. fp32 products run without tensor cores, in registers.
    tile = 16 if qkv.dtype == torch.float32 else 32
    tiles = triton.cdiv(max_length, tile)
    launch(
        kernel,
        (len(offsets) - 1) * heads * tiles * programs_a_tile,
        *tensors,
        offsets,
        tiles,
        heads,
        head_size,
        head_size**-0.5,
        *dropout_arguments(rate, seed),
        TILE=tile,
        WIDTH=max(32, triton.next_power_of_2(head_size)),
        num_warps=4,
        num_stages=2,
    )


@triton.jit
def _locate(
    program: Scalar, Offsets: Pointer, tiles: Scalar, heads: Scalar, TILE: tl.constexpr
) -> Any:
    """This program's head, its sequence's first token and length, and its tile's start."""
    sequence = program // (tiles * heads)
    first = tl.load(Offsets + sequence)
    length = (tl.load(Offsets + sequence + 1) - first).to(tl.int32)
    return program // tiles % heads, first, length, program % tiles * TILE


@triton.jit
def _address(
    Head: Pointer, stride: Scalar, tokens: Block, length: Scalar, size: Scalar, WIDTH: tl.constexpr
) -> Any:
    columns = tl.arange(0, WIDTH)[None, :]
    return Head + tokens[:, None] * stride + columns, (tokens[:, None] < length) & (columns < size)


@triton.jit
def _load(
    Head: Pointer, stride: Scalar, tokens: Block, length: Scalar, size: Scalar, WIDTH: tl.constexpr
) -> Block:
    pointers, inside = _address(Head, stride, tokens, length, size, WIDTH)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _store(
    Head: Pointer, stride: Scalar, tokens: Block, length: Scalar, size: Scalar, value: Block
) -> None:
    pointers, inside = _address(Head, stride, tokens, length, size, value.shape[1])
    tl.store(pointers, value, mask=inside)


@triton.jit
def _load_stats(Stats: Pointer, rows: Block, inside: Block) -> Any:
    """Each query's peak score and 1 / total. A query past the end gets no weight."""
    peak = tl.load(Stats + 2 * rows, mask=inside, other=0.0)
    return peak, tl.load(Stats + 2 * rows + 1, mask=inside, other=0.0)


@triton.jit
def _dot(a: Block, b: Block) -> Block:
    # TF32, the default, would keep 10 bits of an fp32 input.
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _scores(q: Block, k: Block, keys: Block, length: Scalar, scale: Scalar) -> Block:
    """Always this very product: k q^T could round differently, and miss the saved peak."""
    return tl.where(keys[None, :] < length, _dot(q, tl.trans(k)) * scale, float("-inf"))


@triton.jit
def _load_grad(
    Grad: Pointer,
    Out: Pointer,
    stride: Scalar,
    queries: Block,
    length: Scalar,
    size: Scalar,
    WIDTH: tl.constexpr,
) -> Any:
    """With each query's sum(weight * grad_weight), which equals out . grad."""
    grad = _load(Grad, stride, queries, length, size, WIDTH)
    out = _load(Out, stride, queries, length, size, WIDTH)
    return grad, tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _forward(
    QKV: Pointer,
    Out: Pointer,
    Stats: Pointer,
    Offsets: Pointer,
    tiles: Scalar,
    heads: Scalar,
    size: Scalar,
    scale: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, first, length, start = _locate(tl.program_id(0), Offsets, tiles, heads, TILE)
    if start >= length:
        return
    hidden = heads * size
    Q = QKV + first * 3 * hidden + head * size
    queries = start + tl.arange(0, TILE)
    rows = (first + queries) * heads + head
    q = _load(Q, 3 * hidden, queries, length, size, WIDTH)

    peak = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    context = tl.zeros([TILE, WIDTH], tl.float32)
    for key_start in range(0, length, TILE):
        keys = key_start + tl.arange(0, TILE)
        k = _load(Q + hidden, 3 * hidden, keys, length, size, WIDTH)
        v = _load(Q + 2 * hidden, 3 * hidden, keys, length, size, WIDTH)
        scores = _scores(q, k, keys, length, scale)
        top = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - top[:, None])
        rescale = tl.exp(peak - top)
        total = total * rescale + tl.sum(weights, 1)
        weights = drop(weights, rows[:, None], keys[None, :], Seed, threshold, keep_scale)
        context = context * rescale[:, None] + _dot(weights, v)
        peak = top

    context = context / total[:, None]
    _store(Out + first * hidden + head * size, hidden, queries, length, size, context)
    tl.store(Stats + 2 * rows, peak, mask=queries < length)
    tl.store(Stats + 2 * rows + 1, 1.0 / total, mask=queries < length)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward(
    QKV: Pointer,
    Out: Pointer,
    Grad: Pointer,
    Stats: Pointer,
    GradQKV: Pointer,
    Offsets: Pointer,
    tiles: Scalar,
    heads: Scalar,
    size: Scalar,
    scale: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, first, length, start = _locate(tl.program_id(0) // 2, Offsets, tiles, heads, TILE)
    if start >= length:
        return
    hidden = heads * size
    in_qkv, in_out = first * 3 * hidden + head * size, first * hidden + head * size
    Q, GradQ, Out, Grad = QKV + in_qkv, GradQKV + in_qkv, Out + in_out, Grad + in_out
    own = start + tl.arange(0, TILE)

    if tl.program_id(0) % 2 == 0:  # This tile's queries, against every key.
        rows = (first + own) * heads + head
        q = _load(Q, 3 * hidden, own, length, size, WIDTH)
        grad, deltas = _load_grad(Grad, Out, hidden, own, length, size, WIDTH)
        peak, inv_total = _load_stats(Stats, rows, own < length)
        grad_q = tl.zeros([TILE, WIDTH], tl.float32)
        for key_start in range(0, length, TILE):
            keys = key_start + tl.arange(0, TILE)
            k = _load(Q + hidden, 3 * hidden, keys, length, size, WIDTH)
            v = _load(Q + 2 * hidden, 3 * hidden, keys, length, size, WIDTH)
            weights = (
                tl.exp(_scores(q, k, keys, length, scale) - peak[:, None]) * inv_total[:, None]
            )
            grad_kept = _dot(grad, tl.trans(v))
            grad_kept = drop(grad_kept, rows[:, None], keys[None, :], Seed, threshold, keep_scale)
            grad_q += _dot(weights * (grad_kept - deltas[:, None]), k)
        _store(GradQ, 3 * hidden, own, length, size, grad_q * scale)
    else:  # This tile's keys and values, against every query.
        k = _load(Q + hidden, 3 * hidden, own, length, size, WIDTH)
        v = _load(Q + 2 * hidden, 3 * hidden, own, length, size, WIDTH)
        grad_k = tl.zeros([TILE, WIDTH], tl.float32)
        grad_v = tl.zeros([TILE, WIDTH], tl.float32)
        for query_start in range(0, length, TILE):
            queries = query_start + tl.arange(0, TILE)
            rows = (first + queries) * heads + head
            q = _load(Q, 3 * hidden, queries, length, size, WIDTH)
            grad, deltas = _load_grad(Grad, Out, hidden, queries, length, size, WIDTH)
            peak, inv_total = _load_stats(Stats, rows, queries < length)
            weights = tl.exp(_scores(q, k, own, length, scale) - peak[:, None]) * inv_total[:, None]
            kept = drop(weights, rows[:, None], own[None, :], Seed, threshold, keep_scale)
            grad_scores = kept * _dot(grad, tl.trans(v)) - weights * deltas[:, None]
            grad_v += _dot(tl.trans(kept.to(q.dtype)), grad)
            grad_k += _dot(tl.trans(grad_scores.to(q.dtype)), q)
        _store(GradQ + hidden, 3 * hidden, own, length, size, grad_k * scale)
        _store(GradQ + 2 * hidden, 3 * hidden, own, length, size, grad_v)
