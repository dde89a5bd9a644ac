"""Tiles of whole rows, and LayerNorm's arithmetic on them."""

from typing import Any

import triton
import triton.language as tl

from minbert_fast.ops import rows
from minbert_fast.ops.rows import power_of_two
from minbert_fast.ops.triton.launch import Block, Pointer, Scalar

CHUNK_ROWS = rows.CHUNK_ROWS["triton"]
UNSPECIALISED = ["count", "Seed", "threshold"]


def tiling(width: int, elements: int = 1024) -> dict[str, int]:
    """Launch options for tiles of about so many elements."""
    columns = max(256, power_of_two(width))
    count = max(1, min(elements // columns, 4))
    # At most 16 elements for each thread, whose registers would otherwise spill.
    return {"ROWS": count, "COLUMNS": columns, "num_warps": max(4, count * columns // 512)}


@triton.jit
def row_numbers(tile: Scalar, ROWS: tl.constexpr) -> Block:
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_float(Elements: Pointer, inside: Block) -> Block:
    return tl.load(Elements, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def normalise(x: Block, real_rows: Block, inside: Block, width: Scalar, eps: Scalar) -> Any:
    """x must be zero outside. Returns its rows at mean 0 and variance 1, and their 1 / std."""
    # Centring first, since E[x^2] - E[x]^2 cancels when the mean is large.
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    variance = tl.sum(centred * centred, 1, keep_dims=True) / width
    # With eps at 0, a row past the end would otherwise put NaNs into the column sums.
    inv_std = tl.rsqrt(tl.where(real_rows, variance + eps, 1.0))
    return centred * inv_std, inv_std


@triton.jit
def normalise_backward(grad: Block, normalised: Block, inv_std: Block, width: Scalar) -> Block:
    mean = tl.sum(grad, 1, keep_dims=True) / width
    slope = tl.sum(grad * normalised, 1, keep_dims=True) / width
    return (grad - mean - normalised * slope) * inv_std


@triton.jit
def store_column_sums(Sums: Pointer, slot: Scalar, x: Block, columns: Block, width: Scalar) -> None:
    """Writes the sum of x's rows to row `slot` of Sums."""
    sums = tl.sum(x, 0, keep_dims=True)
    tl.store(Sums + slot.to(tl.int64) * width + columns, sums, mask=columns < width)
