"""The twin of csrc/cuda/adamw.cu, which needs no nvcc: one launch steps any number of tensors.

All that differs between steps is read from the device's memory, so a CUDA graph can replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops.triton.launch import Block, Pointer, Scalar, launch
from minbert_fast.ops.triton.rows import load_float

CHUNK = 8192  # A program's elements.
_BLOCK = 1024
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def step(
    tensors: Tensor,
    coefficients: Tensor,
    chunks: int,
    grad_scale: Tensor | None,
    param_dtype: torch.dtype,
    grad_dtype: torch.dtype,
    amsgrad: bool,
    skips_nan: bool,
) -> None:
    """tensors: int64 [count, 9], whose columns are the first chunk, the size, the row of
    `coefficients`, and the addresses of the parameter, its gradient, its master and three moments.
    coefficients: [rows, 8]. With `skips_nan`, a `grad_scale` of NaN leaves everything as it is.
    """
    launch(
        _step,
        chunks,
        tensors,
        coefficients,
        grad_scale,
        len(tensors),
        PARAM=_TYPES[param_dtype],
        GRAD=_TYPES[grad_dtype],
        HAS_MASTER=param_dtype != torch.float32,
        AMSGRAD=amsgrad,
        SKIPS_NAN=skips_nan,
        CHUNK=CHUNK,
        BLOCK=_BLOCK,
        num_warps=4,
    )


@triton.jit
def _find(Tensors: Pointer, count: Scalar, chunk: Scalar) -> Pointer:
    """The last tensor that starts at or before the chunk, which passes over empty ones."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        has_started = tl.load(Tensors + 9 * middle) <= chunk
        low, high = tl.where(has_started, middle, low), tl.where(has_started, high, middle)
    return Tensors + 9 * low


@triton.jit
def _elements(Address: Pointer, at: Block, TYPE: tl.constexpr) -> Block:
    return tl.load(Address).to(tl.pointer_type(TYPE)) + at


@triton.jit(do_not_specialize=["Coefficients", "Scale", "count"])
def _step(
    Tensors: Pointer,
    Coefficients: Pointer,
    Scale: Pointer,
    count: Scalar,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    HAS_MASTER: tl.constexpr,
    AMSGRAD: tl.constexpr,
    SKIPS_NAN: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    Row = _find(Tensors, count, tl.program_id(0))
    first, size = (tl.program_id(0) - tl.load(Row)) * CHUNK, tl.load(Row + 1)
    Own = Coefficients + 8 * tl.load(Row + 2)
    grad_scale, decay = tl.load(Own), tl.load(Own + 1)
    one_minus_beta1, beta2, one_minus_beta2 = tl.load(Own + 2), tl.load(Own + 3), tl.load(Own + 4)
    step_size, inv_sqrt_bias2, eps = tl.load(Own + 5), tl.load(Own + 6), tl.load(Own + 7)
    if Scale is not None:
        grad_scale *= tl.load(Scale)
    if SKIPS_NAN:
        size = tl.where(grad_scale == grad_scale, size, 0)

    for start in range(first, tl.minimum(first + CHUNK, size), BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside = at < size
        Param, Master = _elements(Row + 3, at, PARAM), _elements(Row + 5, at, tl.float32)
        Mean, Square = _elements(Row + 6, at, tl.float32), _elements(Row + 7, at, tl.float32)
        weight = load_float(Param, inside)
        grad = load_float(_elements(Row + 4, at, GRAD), inside) * grad_scale
        mean, square = load_float(Mean, inside), load_float(Square, inside)
        if HAS_MASTER:
            # A master that no longer rounds to its parameter is stale: someone has set that.
            master = load_float(Master, inside)
            weight = tl.where(master.to(PARAM).to(tl.float32) == weight, master, weight)

        mean += (grad - mean) * one_minus_beta1
        square = square * beta2 + grad * grad * one_minus_beta2
        tl.store(Mean, mean, mask=inside)
        tl.store(Square, square, mask=inside)
        if AMSGRAD:
            Peak = _elements(Row + 8, at, tl.float32)
            peak = load_float(Peak, inside)
            square = tl.where(peak > square, peak, square)
            tl.store(Peak, square, mask=inside)

        weight = weight * decay - mean * step_size / (tl.sqrt_rn(square) * inv_sqrt_bias2 + eps)
        if HAS_MASTER:
            tl.store(Master, weight, mask=inside)
        tl.store(Param, weight, mask=inside)
