"""Computations in the form that a CUDA graph can replay."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minbert_fast.data.tokens import Sequences
from minbert_fast.encoder import buckets, packed
from minbert_fast.families import view
from minbert_fast.model.packing import pack
from minbert_fast.model.pooling import FirstToken, Pooling


class Fixed(NamedTuple):
    """Two with the same key and shapes make the same launches, and differ only in their inputs.

    `compute` takes the inputs on the device. It sends nothing else there, and reads nothing back.
    """

    key: Hashable
    inputs: tuple[Tensor, ...]  # On the host.
    compute: Callable[..., Tensor]
    tokens: int


def pooled(bert: Any, sequences: Sequences, pooling: Pooling) -> Fixed:
    """A vector for each sequence, from one input."""
    filled, count = buckets.filled(pack(sequences, bert.config)), len(sequences)
    parts = filled.ids, filled.types, filled.positions, filled.packing.offsets

    def compute(numbers: Tensor) -> Tensor:
        encoder, packing = view(bert), copy.copy(filled.packing)
        ids, types, positions, packing.offsets = numbers.split([len(part) for part in parts])
        tokens = packed.PackedTokens(ids, types, positions, packing)
        if not isinstance(pooling, FirstToken):
            return pooling(encoder, packed.encode(encoder, tokens), packing.offsets[: count + 1])
        firsts = packed.encode(encoder, tokens, rows=packing.offsets[:count])
        return pooling.of_first_tokens(encoder, firsts)

    key = pooling, count, filled.packing.max_length
    return Fixed(key, (torch.cat(parts),), compute, len(sequences.ids))
