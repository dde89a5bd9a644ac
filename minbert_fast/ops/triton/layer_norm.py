"""LayerNorm of a sum that is never stored: the backward pass adds it up again from the inputs."""

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.rows import parts
from minbert_fast.ops.triton.dropout import drop, dropout_arguments
from minbert_fast.ops.triton.launch import NO_SPILLS, Pointer, Scalar, launch
from minbert_fast.ops.triton.rows import (
    CHUNK_ROWS,
    UNSPECIALISED,
    load_float,
    normalise,
    normalise_backward,
    row_numbers,
    store_column_sums,
    tiling,
)


def forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rate: float,
    seed: Tensor | None,
    out: Tensor,
    copy: Tensor | None = None,
) -> None:
    options = tiling(x.shape[1])
    tensors = x, x_bias, residual, weight, bias, out, copy
    programs = parts(x.shape[0], options["ROWS"])
    launch(_forward, programs, *tensors, *x.shape, eps, *dropout_arguments(rate, seed), **options)


def backward(
    grad: Tensor,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    rate: float,
    seed: Tensor | None,
    grad_x: Tensor,
    grad_residual: Tensor,
    sums: Tensor,
    grad_copy: Tensor | None = None,
) -> None:
    tensors = grad, grad_copy, x, x_bias, residual, weight, grad_x, grad_residual, sums
    scalars = *x.shape, eps, *dropout_arguments(rate, seed)
    # A program goes through its chunk tile by tile, and waits for memory in each.
    options = tiling(x.shape[1], elements=4096)
    options |= NO_SPILLS if options["ROWS"] > 1 else {}  # A wider row has too many threads.
    launch(_backward, sums.shape[0], *tensors, *scalars, CHUNK=CHUNK_ROWS, **options)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _forward(
    X: Pointer,
    XBias: Pointer,
    Residual: Pointer,
    Weight: Pointer,
    Bias: Pointer,
    Out: Pointer,
    Copy: Pointer,
    count: Scalar,
    width: Scalar,
    eps: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < count) & (columns < width)
    x = load_float(X + at, inside)
    if Residual is not None:
        x += load_float(XBias + columns, columns < width)
        x = drop(x, rows, columns, Seed, threshold, keep_scale) + load_float(Residual + at, inside)
    normalised, _ = normalise(x, rows < count, inside, width, eps)
    out = normalised * load_float(Weight + columns, columns < width)
    if Bias is not None:
        out += load_float(Bias + columns, columns < width)
    tl.store(Out + at, out, mask=inside)
    if Copy is not None:
        tl.store(Copy + at, out, mask=inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _backward(
    Grad: Pointer,
    GradCopy: Pointer,
    X: Pointer,
    XBias: Pointer,
    Residual: Pointer,
    Weight: Pointer,
    GradX: Pointer,
    GradResidual: Pointer,
    Sums: Pointer,
    count: Scalar,
    width: Scalar,
    eps: Scalar,
    Seed: Pointer,
    threshold: Scalar,
    keep_scale: Scalar,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    weight = load_float(Weight + columns, columns < width)
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_x_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(CHUNK // ROWS):
        rows = row_numbers(chunk * (CHUNK // ROWS) + tile, ROWS)
        at, inside = rows * width + columns, (rows < count) & (columns < width)
        x = load_float(X + at, inside)
        if Residual is not None:
            x += load_float(XBias + columns, columns < width)
            x = drop(x, rows, columns, Seed, threshold, keep_scale)
            x += load_float(Residual + at, inside)
        normalised, inv_std = normalise(x, rows < count, inside, width, eps)
        grad = load_float(Grad + at, inside)
        if GradCopy is not None:
            grad += load_float(GradCopy + at, inside)
        grad_weight += grad * normalised
        grad_bias += grad
        grad = normalise_backward(grad * weight, normalised, inv_std, width)
        if Residual is not None:
            tl.store(GradResidual + at, grad, mask=inside)
            grad = drop(grad, rows, columns, Seed, threshold, keep_scale)
            grad_x_bias += grad
        tl.store(GradX + at, grad, mask=inside)
    store_column_sums(Sums, 3 * chunk, grad_weight, columns, width)
    store_column_sums(Sums, 3 * chunk + 1, grad_bias, columns, width)
    store_column_sums(Sums, 3 * chunk + 2, grad_x_bias, columns, width)
