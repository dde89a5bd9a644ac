"""The dropout mask that `minbert_fast.ops.dropout` defines."""

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.dropout import threshold_and_scale
from minbert_fast.ops.triton.launch import Block, Pointer, Scalar


def dropout_arguments(rate: float, seed: Tensor | None) -> tuple[Tensor | None, int, float]:
    """Without a seed, a kernel is compiled without its dropout."""
    return seed, *threshold_and_scale(rate)


@triton.jit
def _scramble(x: Block) -> Block:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def drop(
    x: Block, rows: Block, columns: Block, Seed: Pointer, threshold: Scalar, scale: Scalar
) -> Block:
    """Applies the mask to x. rows and columns must broadcast to its shape."""
    if Seed is not None:
        seed = tl.load(Seed)
        keys = _scramble(rows.to(tl.uint32) + seed.to(tl.uint32))
        keys = _scramble(keys ^ (seed >> 32).to(tl.uint32))
        bits = _scramble(keys + columns.to(tl.uint32) * 0x9E3779B9)
        x = tl.where((bits >> 8).to(tl.int32) >= threshold, x * scale, 0.0)
    return x
