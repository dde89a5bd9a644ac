"""gelu(x + bias). A program takes one chunk of rows, in one band of columns."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.triton.launch import Block, Pointer, Scalar, launch
from minbert_fast.ops.triton.rows import CHUNK_ROWS, load_float, row_numbers, store_column_sums

_BAND = 256


def forward(x: Tensor, bias: Tensor, out: Tensor) -> None:
    _launch(_forward, x, bias, out)


def backward(grad: Tensor, x: Tensor, bias: Tensor, grad_x: Tensor, sums: Tensor) -> None:
    _launch(_backward, x, bias, grad, grad_x, sums)


def _launch(kernel: Any, x: Tensor, *others: Tensor) -> None:
    programs = triton.cdiv(len(x), CHUNK_ROWS) * triton.cdiv(x.shape[1], _BAND)
    launch(kernel, programs, x, *others, *x.shape, ROWS=CHUNK_ROWS, COLUMNS=_BAND, num_warps=4)


@triton.jit
def _locate(count: Scalar, width: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    bands = tl.cdiv(width, COLUMNS)
    chunk = tl.program_id(0) // bands
    columns = tl.program_id(0) % bands * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = row_numbers(chunk, ROWS)
    return chunk, columns, rows * width + columns, (rows < count) & (columns < width)


@triton.jit
def _normal_cdf(z: Block) -> Block:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit(do_not_specialize=["count"])
def _forward(
    X: Pointer,
    Bias: Pointer,
    Out: Pointer,
    count: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, columns, at, inside = _locate(count, width, ROWS, COLUMNS)
    z = load_float(X + at, inside) + load_float(Bias + columns, columns < width)
    tl.store(Out + at, z * _normal_cdf(z), mask=inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    X: Pointer,
    Bias: Pointer,
    Grad: Pointer,
    GradX: Pointer,
    Sums: Pointer,
    count: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, columns, at, inside = _locate(count, width, ROWS, COLUMNS)
    z = load_float(X + at, inside) + load_float(Bias + columns, columns < width)
    density = tl.exp(-0.5 * z * z) * 0.3989422804014327
    grad = load_float(Grad + at, inside) * (_normal_cdf(z) + z * density)
    tl.store(GradX + at, grad, mask=inside)
    store_column_sums(Sums, chunk, grad, columns, width)
