"""activation(x + bias), and the gate. A program takes one chunk of rows, in one band of columns."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.rows import parts
from minbert_fast.ops.triton.dropout import drop, dropout_arguments
from minbert_fast.ops.triton.launch import NO_SPILLS, Block, Pointer, Scalar, launch
from minbert_fast.ops.triton.rows import (
    CHUNK_ROWS,
    UNSPECIALISED,
    load_float,
    row_numbers,
    store_column_sums,
)

_BAND = 512  # Each thread then sums whole columns, and needs no other's.


def forward(x: Tensor, bias: Tensor, activation: str, out: Tensor) -> None:
    _launch(_forward, activation, out, x, bias)


def backward(
    grad: Tensor, x: Tensor, bias: Tensor, activation: str, grad_x: Tensor, sums: Tensor
) -> None:
    _launch(_backward, activation, grad, x, bias, grad_x, sums)


def gate_forward(x: Tensor, activation: str, rate: float, seed: Tensor | None, out: Tensor) -> None:
    _launch(_gate_forward, activation, out, x, *dropout_arguments(rate, seed))


def gate_backward(
    grad: Tensor, x: Tensor, activation: str, rate: float, seed: Tensor | None, grad_x: Tensor
) -> None:
    _launch(
        _gate_backward, activation, grad, x, grad_x, *dropout_arguments(rate, seed), **NO_SPILLS
    )


def _launch(kernel: Any, activation: str, like_out: Tensor, *others: Any, **limits: int) -> None:
    count, width = like_out.shape
    programs = parts(count, CHUNK_ROWS) * parts(width, _BAND)
    options = {"ACTIVATION": activation, "ROWS": CHUNK_ROWS, "COLUMNS": _BAND, "num_warps": 4}
    launch(kernel, programs, like_out, *others, count, width, **options, **limits)


@triton.jit
def _locate(count: Scalar, width: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    bands = tl.cdiv(width, COLUMNS)
    chunk = tl.program_id(0) // bands
    columns = tl.program_id(0) % bands * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = row_numbers(chunk, ROWS)
    return chunk, rows, columns, (rows < count) & (columns < width)


@triton.jit
def _activate(z: Block, ACTIVATION: tl.constexpr) -> Any:
    """The value and the slope. Each activation is z cdf(z), for some distribution."""
    if ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        pdf = tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u / 2)) / 2 is the logistic function of u.
        odds = tl.exp(-tl.abs(z * (1.5957691216057308 + 0.07135481627260025 * z * z)))
        tail = odds / (1.0 + odds)
        cdf = tl.where(z < 0, tail, 1.0 - tail)
        pdf = tail * (1.0 - tail) * (1.5957691216057308 + 0.21406444881780076 * z * z)
    else:
        cdf = tl.where(z > 0, 1.0, 0.0)
        pdf = tl.zeros(z.shape, tl.float32)
    return z * cdf, cdf + z * pdf


@triton.jit(do_not_specialize=["count"])
def _forward(
    Out: Pointer,
    X: Pointer,
    Bias: Pointer,
    count: Scalar,
    width: Scalar,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _chunk, rows, columns, inside = _locate(count, width, ROWS, COLUMNS)
    at = rows * width + columns
    z = load_float(X + at, inside) + load_float(Bias + columns, columns < width)
    value, _slope = _activate(z, ACTIVATION)
    tl.store(Out + at, value, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    Grad: Pointer,
    X: Pointer,
    Bias: Pointer,
    GradX: Pointer,
    Sums: Pointer,
    count: Scalar,
    width: Scalar,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, rows, columns, inside = _locate(count, width, ROWS, COLUMNS)
    at = rows * width + columns
    z = load_float(X + at, inside) + load_float(Bias + columns, columns < width)
    _value, slope = _activate(z, ACTIVATION)
    grad = load_float(Grad + at, inside) * slope
    tl.store(GradX + at, grad, mask=inside)
    store_column_sums(Sums, chunk, grad, columns, width)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _gate_forward(
    Out: Pointer,
    X: Pointer,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    count: Scalar,
    width: Scalar,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _chunk, rows, columns, inside = _locate(count, width, ROWS, COLUMNS)
    at = rows * 2 * width + columns
    value, _slope = _activate(load_float(X + at, inside), ACTIVATION)
    gated = value * load_float(X + at + width, inside)
    gated = drop(gated, rows, columns, Seed, threshold, keep_scale)
    tl.store(Out + rows * width + columns, gated, mask=inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _gate_backward(
    Grad: Pointer,
    X: Pointer,
    GradX: Pointer,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    count: Scalar,
    width: Scalar,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _chunk, rows, columns, inside = _locate(count, width, ROWS, COLUMNS)
    at = rows * 2 * width + columns
    value, slope = _activate(load_float(X + at, inside), ACTIVATION)
    grad = load_float(Grad + rows * width + columns, inside)
    grad = drop(grad, rows, columns, Seed, threshold, keep_scale)
    tl.store(GradX + at, grad * slope * load_float(X + at + width, inside), mask=inside)
    tl.store(GradX + at + width, grad * value, mask=inside)
