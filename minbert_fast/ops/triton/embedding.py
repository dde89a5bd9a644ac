"""The embedding sum, LayerNorm and dropout. The backward pass looks the rows up again."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from minbert_fast.ops import torch_internals
from minbert_fast.ops.rows import parts
from minbert_fast.ops.triton.dropout import drop, dropout_arguments
from minbert_fast.ops.triton.launch import Block, Pointer, Scalar, launch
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

_UNSPECIALISED = [*UNSPECIALISED, "words", "types", "positions"]


def forward(
    ids: Tensor,
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    seed: Tensor | None,
    out: Tensor,
) -> None:
    options = tiling(out.shape[1])
    scalars = *map(len, tables), *out.shape, eps, *dropout_arguments(rate, seed)
    programs = parts(len(out), options["ROWS"])
    all_known = ids.new_ones(())
    launch(_forward, programs, ids, *tables, weight, bias, out, all_known, *scalars, **options)
    # It stops the device before a backward pass could write outside a table's gradient.
    torch_internals.assert_on_device(
        all_known, "a word id, a token type id or a position is outside its embedding table"
    )


def backward(
    grad: Tensor,
    ids: Tensor,
    tables: Sequence[Tensor],
    weight: Tensor,
    eps: float,
    rate: float,
    seed: Tensor | None,
    grad_sum: Tensor,
    sums: Tensor,
) -> None:
    tensors = grad, ids, *tables, weight, grad_sum, sums
    scalars = *map(len, tables), *grad.shape, eps, *dropout_arguments(rate, seed)
    launch(_backward, len(sums), *tensors, *scalars, CHUNK=CHUNK_ROWS, **tiling(grad.shape[1]))


@triton.jit
def _load_ids(entries: Scalar, Ids: Pointer, rows: Block, count: Scalar) -> Any:
    ids = tl.load(Ids + rows, mask=rows < count, other=0)
    return ids, (ids >= 0) & (ids < entries)


@triton.jit
def _look_up(
    Table: Pointer,
    entries: Scalar,
    Ids: Pointer,
    rows: Block,
    count: Scalar,
    columns: Block,
    width: Scalar,
) -> Block:
    ids, known = _load_ids(entries, Ids, rows, count)
    return load_float(Table + ids * width + columns, known & (columns < width))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _forward(
    Ids: Pointer,
    Words: Pointer,
    Types: Pointer,
    Positions: Pointer,
    Weight: Pointer,
    Bias: Pointer,
    Out: Pointer,
    AllKnown: Pointer,
    words: Scalar,
    types: Scalar,
    positions: Scalar,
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
    inside = (rows < count) & (columns < width)
    _, word_known = _load_ids(words, Ids, rows, count)
    _, type_known = _load_ids(types, Ids + count, rows, count)
    _, position_known = _load_ids(positions, Ids + count + count, rows, count)
    tl.store(AllKnown + 0 * rows, 0, mask=~(word_known & type_known & position_known))
    x = _look_up(Words, words, Ids, rows, count, columns, width)
    x += _look_up(Types, types, Ids + count, rows, count, columns, width)
    x += _look_up(Positions, positions, Ids + count + count, rows, count, columns, width)
    normalised, _ = normalise(x, rows < count, inside, width, eps)
    out = normalised * load_float(Weight + columns, columns < width)
    out += load_float(Bias + columns, columns < width)
    out = drop(out, rows, columns, Seed, threshold, keep_scale)
    tl.store(Out + rows * width + columns, out, mask=inside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward(
    Grad: Pointer,
    Ids: Pointer,
    Words: Pointer,
    Types: Pointer,
    Positions: Pointer,
    Weight: Pointer,
    GradSum: Pointer,
    Sums: Pointer,
    words: Scalar,
    types: Scalar,
    positions: Scalar,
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
    for tile in range(CHUNK // ROWS):
        rows = row_numbers(chunk * (CHUNK // ROWS) + tile, ROWS)
        at, inside = rows * width + columns, (rows < count) & (columns < width)
        x = _look_up(Words, words, Ids, rows, count, columns, width)
        x += _look_up(Types, types, Ids + count, rows, count, columns, width)
        x += _look_up(Positions, positions, Ids + count + count, rows, count, columns, width)
        normalised, inv_std = normalise(x, rows < count, inside, width, eps)
        grad = drop(load_float(Grad + at, inside), rows, columns, Seed, threshold, keep_scale)
        grad_weight += grad * normalised
        grad_bias += grad
        grad = normalise_backward(grad * weight, normalised, inv_std, width)
        tl.store(GradSum + at, grad, mask=inside)
    store_column_sums(Sums, 2 * chunk, grad_weight, columns, width)
    store_column_sums(Sums, 2 * chunk + 1, grad_bias, columns, width)
