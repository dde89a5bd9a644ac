"""Attention with an online softmax. A program takes one tile of one head of one sequence.

In the backward pass half the programs go over queries and half over keys, so none needs atomics.
A bias's gradient has a kernel of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops import backend
from minbert_fast.ops.distances import Distances
from minbert_fast.ops.rows import parts, power_of_two
from minbert_fast.ops.triton.dropout import drop, dropout_arguments
from minbert_fast.ops.triton.launch import NO_SPILLS, Pointer, Scalar, launch
from minbert_fast.ops.triton.tiles import (
    dot,
    load_grad,
    load_stats,
    load_tile,
    locate,
    score,
    store_tile,
    within_reach,
)

# These change from batch to batch, or gain nothing from being known.
_UNSPECIALISED = ["tiles", "heads", "window", "span", "Seed", "threshold"]
_LONG = 48  # From this mean length on, the larger tile is faster on an H100.


def forward(
    qkv: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    distances: Distances,
    out: Tensor,
    stats: Tensor,
) -> None:
    _launch(_forward, (qkv, out, stats), offsets, max_length, rate, seed, distances)


def backward(
    grad: Tensor,
    qkv: Tensor,
    out: Tensor,
    stats: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    distances: Distances,
    grad_qkv: Tensor,
    grad_bias: Tensor,
) -> None:
    batch = offsets, max_length, rate, seed, distances
    _launch(_backward, (qkv, out, grad, stats, grad_qkv), *batch, programs_a_tile=2)
    if distances.bias is not None:
        sums = grad_bias.new_zeros(
            (len(offsets) - 1) * _tile(qkv, offsets, distances), *grad_bias.shape
        )
        _launch(_bias_backward, (qkv, out, grad, stats, sums), *batch, programs_a_tile=2)
        torch.sum(sums, 0, out=grad_bias)


def _tile(qkv: Tensor, offsets: Tensor, distances: Distances) -> int:
    """The same in both passes, as another tile could round a score differently."""
    if qkv.dtype == torch.float32:  # Its products run without tensor cores, in registers.
        return 16
    is_long = qkv.shape[0] >= _LONG * (offsets.shape[0] - 1)
    has_registers = qkv.shape[3] <= 64 and distances.bias is None
    return 64 if is_long and has_registers and _takes_large_tiles(qkv.device) else 32


def _takes_large_tiles(device: torch.device) -> bool:
    """Hopper's products read shared memory. Other cards' read registers, which would run out."""
    return device.type != "cuda" or backend.capability(device)[0] == 9


def _launch(
    kernel: Any,
    tensors: tuple[Tensor, ...],
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    distances: Distances,
    programs_a_tile: int = 1,
) -> None:
    qkv = tensors[0]
    heads, head_size = qkv.shape[2:]
    tile = _tile(qkv, offsets, distances)
    tiles = parts(max_length, tile)
    launch(
        kernel,
        (offsets.shape[0] - 1) * heads * tiles * programs_a_tile,
        *tensors,
        offsets,
        tiles,
        heads,
        head_size,
        head_size**-0.5,
        *distances,
        0 if distances.bias is None else distances.bias.shape[1],
        *dropout_arguments(rate, seed),
        TILE=tile,
        WIDTH=max(32, power_of_two(head_size)),
        num_warps=4,
        num_stages=1,  # With two, the backward pass takes twice as long.
        **NO_SPILLS,
    )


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
    window: Scalar,
    Bias: Pointer,
    span: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, first, length, start = locate(tl.program_id(0), Offsets, tiles, heads, TILE)
    if start >= length:
        return
    hidden, middle = heads * size, head * span + span // 2
    begin, end = within_reach(start, length, window, TILE)
    Q = QKV + first * 3 * hidden + head * size
    queries = start + tl.arange(0, TILE)
    rows = (first + queries) * heads + head
    q = load_tile(Q, 3 * hidden, queries, length, size, WIDTH)

    # It is finite, as the window may hide all of a query's first tile.
    peak = tl.full([TILE], -3.0e38, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    context = tl.zeros([TILE, WIDTH], tl.float32)
    for key_start in range(begin, end, TILE):
        keys = key_start + tl.arange(0, TILE)
        k = load_tile(Q + hidden, 3 * hidden, keys, length, size, WIDTH)
        v = load_tile(Q + 2 * hidden, 3 * hidden, keys, length, size, WIDTH)
        scores = score(q, k, queries, keys, length, scale, window, Bias, middle)
        top = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - top[:, None])
        rescale = tl.exp(peak - top)
        total = total * rescale + tl.sum(weights, 1)
        weights = drop(weights, rows[:, None], keys[None, :], Seed, threshold, keep_scale)
        context = context * rescale[:, None] + dot(weights, v)
        peak = top

    context = context / total[:, None]
    store_tile(Out + first * hidden + head * size, hidden, queries, length, size, context)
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
    window: Scalar,
    Bias: Pointer,
    span: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head, first, length, start = locate(tl.program_id(0) // 2, Offsets, tiles, heads, TILE)
    if start >= length:
        return
    hidden, middle = heads * size, head * span + span // 2
    begin, end = within_reach(start, length, window, TILE)
    in_qkv, in_out = first * 3 * hidden + head * size, first * hidden + head * size
    Q, GradQ, Out, Grad = QKV + in_qkv, GradQKV + in_qkv, Out + in_out, Grad + in_out
    own = start + tl.arange(0, TILE)

    if tl.program_id(0) % 2 == 0:  # This tile's queries, against every key.
        rows = (first + own) * heads + head
        q = load_tile(Q, 3 * hidden, own, length, size, WIDTH)
        grad, deltas = load_grad(Grad, Out, hidden, own, length, size, WIDTH)
        peak, inv_total = load_stats(Stats, rows, own < length)
        grad_q = tl.zeros([TILE, WIDTH], tl.float32)
        for key_start in range(begin, end, TILE):
            keys = key_start + tl.arange(0, TILE)
            k = load_tile(Q + hidden, 3 * hidden, keys, length, size, WIDTH)
            v = load_tile(Q + 2 * hidden, 3 * hidden, keys, length, size, WIDTH)
            scores = score(q, k, own, keys, length, scale, window, Bias, middle)
            weights = tl.exp(scores - peak[:, None]) * inv_total[:, None]
            grad_kept = dot(grad, tl.trans(v))
            grad_kept = drop(grad_kept, rows[:, None], keys[None, :], Seed, threshold, keep_scale)
            grad_q += dot(weights * (grad_kept - deltas[:, None]), k)
        store_tile(GradQ, 3 * hidden, own, length, size, grad_q * scale)
    else:  # This tile's keys and values, against every query.
        k = load_tile(Q + hidden, 3 * hidden, own, length, size, WIDTH)
        v = load_tile(Q + 2 * hidden, 3 * hidden, own, length, size, WIDTH)
        grad_k = tl.zeros([TILE, WIDTH], tl.float32)
        grad_v = tl.zeros([TILE, WIDTH], tl.float32)
        for query_start in range(begin, end, TILE):
            queries = query_start + tl.arange(0, TILE)
            rows = (first + queries) * heads + head
            q = load_tile(Q, 3 * hidden, queries, length, size, WIDTH)
            grad, deltas = load_grad(Grad, Out, hidden, queries, length, size, WIDTH)
            peak, inv_total = load_stats(Stats, rows, queries < length)
            scores = score(q, k, queries, own, length, scale, window, Bias, middle)
            weights = tl.exp(scores - peak[:, None]) * inv_total[:, None]
            kept = drop(weights, rows[:, None], own[None, :], Seed, threshold, keep_scale)
            grad_v += dot(tl.trans(kept.to(q.dtype)), grad)
            grad_kept = dot(grad, tl.trans(v))
            grad_kept = drop(grad_kept, rows[:, None], own[None, :], Seed, threshold, keep_scale)
            grad_scores = weights * (grad_kept - deltas[:, None])
            grad_k += dot(tl.trans(grad_scores.to(q.dtype)), q)
        store_tile(GradQ + hidden, 3 * hidden, own, length, size, grad_k * scale)
        store_tile(GradQ + 2 * hidden, 3 * hidden, own, length, size, grad_v)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _bias_backward(
    QKV: Pointer,
    Out: Pointer,
    Grad: Pointer,
    Stats: Pointer,
    Sums: Pointer,
    Offsets: Pointer,
    tiles: Scalar,
    heads: Scalar,
    size: Scalar,
    scale: Scalar,
    window: Scalar,
    Bias: Pointer,
    span: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program adds up the scores' gradients along one diagonal of tiles, where the distances
    repeat. Sums: zeros of [sequences, TILE, heads, span], of which no two programs share one."""
    program, is_above = tl.program_id(0) // 2, tl.program_id(0) % 2
    head, first, length, gap = locate(program, Offsets, tiles, heads, TILE)
    if gap >= length or (gap == 0 and is_above == 1):
        return
    hidden, middle = heads * size, head * span + span // 2
    Q, in_out = QKV + first * 3 * hidden + head * size, first * hidden + head * size
    lanes = tl.arange(0, TILE)
    first_queries, first_keys = lanes + gap * (1 - is_above), lanes + gap * is_above

    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, length - gap, TILE):
        queries, keys = start + first_queries, start + first_keys
        rows = (first + queries) * heads + head
        q = load_tile(Q, 3 * hidden, queries, length, size, WIDTH)
        k = load_tile(Q + hidden, 3 * hidden, keys, length, size, WIDTH)
        v = load_tile(Q + 2 * hidden, 3 * hidden, keys, length, size, WIDTH)
        grad, deltas = load_grad(Grad + in_out, Out + in_out, hidden, queries, length, size, WIDTH)
        peak, inv_total = load_stats(Stats, rows, queries < length)
        scores = score(q, k, queries, keys, length, scale, window, Bias, middle)
        weights = tl.exp(scores - peak[:, None]) * inv_total[:, None]
        kept = drop(weights, rows[:, None], keys[None, :], Seed, threshold, keep_scale)
        total += kept * dot(grad, tl.trans(v)) - weights * deltas[:, None]

    distances = first_queries[:, None] - first_keys[None, :]
    slots = (program // (tiles * heads)).to(tl.int64) * TILE + lanes[:, None]
    tl.store(
        Sums + slots * heads * span + middle + distances, total, mask=tl.abs(distances) < length
    )
