"""Rotary positions. A row is one head of a token's query, key or value."""

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.rows import parts, power_of_two
from minbert_fast.ops.triton.launch import Pointer, Scalar, launch
from minbert_fast.ops.triton.rows import load_float, row_numbers

_ROWS = 32


def turn(qkv: Tensor, cosines: Tensor, sines: Tensor, direction: float, out: Tensor) -> None:
    count, heads, half = qkv.shape[:3].numel(), qkv.shape[2], cosines.shape[1]
    arguments = qkv, cosines, sines, out, count, heads, half, direction
    options = {"ROWS": _ROWS, "PAIRS": power_of_two(half), "num_warps": 4}
    launch(_turn, parts(count, _ROWS), *arguments, **options)


@triton.jit(do_not_specialize=["count", "heads"])
def _turn(
    QKV: Pointer,
    Cosines: Pointer,
    Sines: Pointer,
    Out: Pointer,
    count: Scalar,
    heads: Scalar,
    half: Scalar,
    direction: Scalar,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    rows, pairs = row_numbers(tl.program_id(0), ROWS), tl.arange(0, PAIRS)[None, :]
    at, inside = rows * 2 * half + pairs, (rows < count) & (pairs < half)
    angles, is_value = rows // (3 * heads) * half + pairs, rows // heads % 3 == 2
    cosine = load_float(Cosines + angles, inside)
    sine = load_float(Sines + angles, inside) * direction
    a, b = load_float(QKV + at, inside), load_float(QKV + at + half, inside)
    tl.store(Out + at, tl.where(is_value, a, a * cosine - b * sine), mask=inside)
    tl.store(Out + at + half, tl.where(is_value, b, b * cosine + a * sine), mask=inside)
