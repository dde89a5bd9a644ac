from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops.abi import ByDistance, Sequences, Window
from minbert_fast.ops.cpu.arguments import dropout
from minbert_fast.ops.distances import Distances
from minbert_fast.ops.native import array, cpu_library, pointer


def forward(
    qkv: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    distances: Distances,
    out: Tensor,
    stats: Tensor,
) -> None:
    cpu_library().minbert_attention_forward(
        *_batch(qkv, offsets, max_length, distances),
        array(qkv),
        dropout(rate, seed),
        array(out),
        pointer(stats),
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
    distances: Distances,
    grad_qkv: Tensor,
    grad_bias: Tensor,
) -> None:
    bias = distances.bias
    sums = None if bias is None else bias.new_zeros(len(offsets) - 1, *bias.shape)
    cpu_library().minbert_attention_backward(
        *_batch(qkv, offsets, max_length, distances),
        *map(array, (grad, qkv, out)),
        pointer(stats),
        dropout(rate, seed),
        array(grad_qkv),
        _by_distance(sums),
    )
    if sums is not None:
        torch.sum(sums, 0, out=grad_bias)


def _batch(qkv: Tensor, offsets: Tensor, max_length: int, distances: Distances) -> tuple[Any, ...]:
    sequences = Sequences(pointer(offsets, torch.int64), len(offsets) - 1, *qkv.shape[2:])
    window = Window(max_length if distances.window is None else distances.window)
    return sequences, window, _by_distance(distances.bias)


def _by_distance(table: Tensor | None) -> Any:
    return ByDistance() if table is None else ByDistance(pointer(table), table.shape[-1])
