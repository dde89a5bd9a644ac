from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops.abi import Sequences
from minbert_fast.ops.cpu.arguments import dropout
from minbert_fast.ops.native import array, cpu_library, pointer


def forward(
    qkv: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
) -> None:
    cpu_library().minbert_attention_forward(
        _sequences(qkv, offsets), array(qkv), dropout(rate, seed), array(out), pointer(stats)
    )


def backward(
    grad: Tensor,
    qkv: Tensor,
    out: Tensor,
    stats: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    grad_qkv: Tensor,
) -> None:
    cpu_library().minbert_attention_backward(
        _sequences(qkv, offsets),
        *map(array, (grad, qkv, out)),
        pointer(stats),
        dropout(rate, seed),
        array(grad_qkv),
    )


def _sequences(qkv: Tensor, offsets: Tensor) -> Any:
    return Sequences(pointer(offsets, torch.int64), len(offsets) - 1, *qkv.shape[2:])
