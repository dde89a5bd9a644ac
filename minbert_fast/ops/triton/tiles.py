"""The tiles that attention's kernels load, score and store."""

from typing import Any

import triton
import triton.language as tl

from minbert_fast.ops.triton.launch import Block, Pointer, Scalar


@triton.jit
def locate(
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
def load_tile(
    Head: Pointer, stride: Scalar, tokens: Block, length: Scalar, size: Scalar, WIDTH: tl.constexpr
) -> Block:
    pointers, inside = _address(Head, stride, tokens, length, size, WIDTH)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tile(
    Head: Pointer, stride: Scalar, tokens: Block, length: Scalar, size: Scalar, value: Block
) -> None:
    pointers, inside = _address(Head, stride, tokens, length, size, value.shape[1])
    tl.store(pointers, value, mask=inside)


@triton.jit
def load_stats(Stats: Pointer, rows: Block, inside: Block) -> Any:
    """Each query's peak score and 1 / total. A query past the end gets no weight."""
    peak = tl.load(Stats + 2 * rows, mask=inside, other=0.0)
    return peak, tl.load(Stats + 2 * rows + 1, mask=inside, other=0.0)


@triton.jit
def dot(a: Block, b: Block) -> Block:
    # TF32, the default, would keep 10 bits of an fp32 input.
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def within_reach(start: Scalar, length: Scalar, window: Scalar, TILE: tl.constexpr) -> Any:
    """The first and the end of the tokens that the tile at `start` sees, and that see it."""
    begin, end = 0, length
    if window is not None:
        begin = tl.maximum(start - window, 0) // TILE * TILE
        end = tl.minimum(start + TILE + window, length)
    return begin, end


@triton.jit
def score(
    q: Block,
    k: Block,
    queries: Block,
    keys: Block,
    length: Scalar,
    scale: Scalar,
    window: Scalar,
    Bias: Pointer,
    middle: Scalar,
) -> Block:
    """Always this very product: k q^T could round differently, and miss the saved peak."""
    scores = dot(q, tl.trans(k)) * scale
    distances, is_query = queries[:, None] - keys[None, :], queries[:, None] < length
    is_seen = keys[None, :] < length
    if Bias is not None:
        scores += tl.load(Bias + middle + distances, mask=is_query & is_seen, other=0.0)
    if window is not None:
        # A query past the end may be far from every key, and its softmax needs one.
        is_seen = is_seen & ((tl.abs(distances) <= window) | ~is_query)
    return tl.where(is_seen, scores, float("-inf"))


@triton.jit
def load_grad(
    Grad: Pointer,
    Out: Pointer,
    stride: Scalar,
    queries: Block,
    length: Scalar,
    size: Scalar,
    WIDTH: tl.constexpr,
) -> Any:
    """With each query's sum(weight * grad_weight), which equals out . grad."""
    grad = load_tile(Grad, stride, queries, length, size, WIDTH)
    out = load_tile(Out, stride, queries, length, size, WIDTH)
    return grad, tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
