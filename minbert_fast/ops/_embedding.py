"""BERT's three embedding lookups, their sum, LayerNorm and dropout, in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import _layer_norm, backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import check_norm, chunk_sums, widened

_KINDS = ("word", "token type", "position")
_NO_PADDING = -1


def embedding_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    dropout: float | masks.Drawn = 0.0,
    padding_idx: Sequence[int | None] = (None, None, None),
) -> Tensor:
    """dropout(LayerNorm(the sum of table[ids] over three tables)): [tokens, width].

    ids: three of [tokens]. tables: three of [entries, width], for words, token types and positions.
    A table's `padding_idx` row gets no gradient. An id outside its table is an IndexError on the
    CPU. On a GPU, as in `nn.Embedding`, it fails an assertion there, and a later call raises that.
    """
    if not len(ids) == len(tables) == len(padding_idx) == len(_KINDS):
        raise ValueError("ids, tables and padding_idx take three entries: word, type and position")
    for kind, indices, table in zip(_KINDS, ids, tables, strict=True):
        if indices.shape != (ids[0].numel(),) or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{kind} ids must be {ids[0].numel()} int32 or int64 values in one axis; "
                f"got {indices.dtype} of shape {list(indices.shape)}"
            )
        if table.dim() != 2:
            raise ValueError(f"the {kind} table must be [entries, width]; got {list(table.shape)}")
        check_norm(table, weight=weight, bias=bias)
        backend.check_same_device(table, indices)
    name = backend.name_for(*tables, weight, bias)
    if name == backend.TORCH:
        words, types, positions = map(F.embedding, ids, tables, padding_idx)
        normalised = _layer_norm.in_torch(words + types + positions, weight, bias, eps)
        return F.dropout(normalised, masks.rate_of(dropout)).to(tables[0].dtype)
    rate, seed = masks.drawn(dropout, weight.device)
    if name == backend.REFERENCE:
        return reference(ids, tables, weight, bias, eps, rate, seed, padding_idx)
    padding = [
        _NO_PADDING if row is None else row % len(table)
        for row, table in zip(padding_idx, tables, strict=True)
    ]
    arguments = (tensor.contiguous() for tensor in (*tables, weight, bias))
    return _forward(*arguments, torch.stack(list(ids)).long(), seed, eps, rate, name, padding)


def reference(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    rate: float,
    seed: Tensor | None,
    padding_idx: Sequence[int | None],
) -> Tensor:
    words, types, positions = map(F.embedding, ids, map(widened, tables), padding_idx)
    normalised = _layer_norm.reference(words + types + positions, weight, bias, eps)
    return masks.reference(normalised, rate, seed).to(tables[0].dtype)


def _allocate(words: Tensor, ids: Tensor) -> Tensor:
    return memory.empty(words, (ids.shape[1], words.shape[1]))


@op("embedding_layer_norm", lambda words, *rest: _allocate(words, ids=rest[4]))
def _forward(
    words: Tensor,
    types: Tensor,
    positions: Tensor,
    weight: Tensor,
    bias: Tensor,
    ids: Tensor,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
    padding: list[int],
) -> Tensor:
    tables = words, types, positions
    if ids.is_cpu and ids.numel():
        _check_in_range(ids, tables)
    out = _allocate(words, ids)
    backend.kernels(name, "embedding").forward(ids, tables, weight, bias, eps, rate, seed, out)
    return out


def _fake_grads(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    grad_sum = torch.empty_like(grad, dtype=torch.float32)
    return grad_sum, grad_sum.new_empty((2, grad.shape[1]))


@op("embedding_layer_norm_backward", _fake_grads)
def _backward(
    grad: Tensor,
    tables: list[Tensor],
    weight: Tensor,
    ids: Tensor,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
) -> tuple[Tensor, Tensor]:
    kernels = backend.kernels(name, "embedding")
    grad_sum, sums = memory.empty(grad, dtype=torch.float32), chunk_sums(name, grad, 2)
    kernels.backward(grad, ids, tables, weight, eps, rate, seed, grad_sum, sums)
    return grad_sum, sums.sum(0)


@op("embedding_table_backward", lambda grad_sum, ids, table, _: torch.empty_like(table))
def _table_gradient(grad_sum: Tensor, ids: Tensor, table: Tensor, padding: int) -> Tensor:
    """Adds each token's gradient to its row in fp32: a token type's row has a term per token."""
    if not ids.is_cpu:
        dense = torch.ops.aten.embedding_dense_backward(grad_sum, ids, len(table), padding, False)
        return dense.to(table.dtype)
    # Summing the used rows alone saves an fp32 copy of the table. On a GPU `unique` would stall.
    used, slots = ids.unique(return_inverse=True)
    sums = grad_sum.new_zeros((len(used), table.shape[1])).index_add_(0, slots, grad_sum)
    sums[used == padding] = 0
    return memory.empty(table).zero_().index_copy_(0, used, sums.to(table.dtype))


def _check_in_range(ids: Tensor, tables: Sequence[Tensor]) -> None:
    lows, highs = (bound.tolist() for bound in ids.aminmax(dim=1))
    for kind, low, high, table in zip(_KINDS, lows, highs, tables, strict=True):
        if low < 0 or high >= len(table):
            culprit = low if low < 0 else high
            raise IndexError(f"{kind} id {culprit} is outside its table of {len(table)} entries")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    words, types, positions, weight, _bias, ids, seed, *ctx.options, ctx.padding = inputs
    ctx.save_for_backward(words, types, positions, weight, ids, seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tables, weight, ids, seed = ctx.saved_tensors
    if modes.needs_torch_gradient(grad):
        eps, rate, _ = ctx.options
        padding = [None if row == _NO_PADDING else row for row in ctx.padding]
        grads = modes.torch_gradient(
            lambda *x: reference(ids.unbind(), x[:3], x[3], x[4], eps, rate, seed, padding),
            [*tables, weight, torch.zeros_like(weight)],  # No gradient depends on the bias.
            grad,
        )
        return *grads, *[None] * 6
    grad_sum, sums = _backward(grad.contiguous(), tables, weight, ids, seed, *ctx.options)
    table_grads = [
        _table_gradient(grad_sum, ids[i], table, ctx.padding[i])
        if ctx.needs_input_grad[i]
        else None
        for i, table in enumerate(tables)
    ]
    return *table_grads, *sums, *[None] * 6


_forward.set_gradient(_save, _differentiate)
