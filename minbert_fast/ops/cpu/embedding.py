from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops.abi import Embeddings, Lookup
from minbert_fast.ops.cpu.arguments import dropout, norm, rows
from minbert_fast.ops.native import array, cpu_library, pointer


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
    cpu_library().minbert_embedding_forward(
        rows(out), _lookups(ids, tables), norm(weight, bias, eps), dropout(rate, seed), array(out)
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
    cpu_library().minbert_embedding_backward(
        rows(grad),
        array(grad),
        _lookups(ids, tables),
        norm(weight, None, eps),
        dropout(rate, seed),
        *map(pointer, (grad_sum, sums)),
    )


def _lookups(ids: Tensor, tables: Sequence[Tensor]) -> Any:
    return Embeddings(*(Lookup(array(tables[i]), pointer(ids[i], torch.int64)) for i in range(3)))
