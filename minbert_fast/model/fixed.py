"""Computations in the form that a CUDA graph can replay."""

import copy
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from minbert_fast.data.tokens import Sequences
from minbert_fast.encoder import graphs, packed
from minbert_fast.families.views import Encoder
from minbert_fast.model.packing import pack
from minbert_fast.model.pooling import FirstToken, Pooling


class Fixed(NamedTuple):
    """Two with the same key and shapes make the same launches, and differ only in their inputs.

    `compute` takes the inputs on the device. It sends nothing else there, and reads nothing back.
    """

    key: Hashable
    inputs: tuple[Tensor, ...]  # On the host.
    compute: Callable[..., Tensor]


def pooled(encoder: Encoder, sequences: Sequences, pooling: Pooling) -> Fixed:
    """A vector for each sequence, from one input."""
    filled, count = graphs.fill_bucket(pack(sequences, encoder.module.config)), len(sequences)
    parts = filled.ids, filled.types, filled.positions, filled.packing.offsets

    def compute(numbers: Tensor) -> Tensor:
        packing = copy.copy(filled.packing)
        ids, types, positions, packing.offsets = numbers.split([len(part) for part in parts])
        tokens = packed.PackedTokens(ids, types, positions, packing)
        if not isinstance(pooling, FirstToken):
            return pooling(encoder, packed.encode(encoder, tokens), packing.offsets[: count + 1])
        firsts = packed.encode(encoder, tokens, rows=packing.offsets[:count])
        return pooling.of_first_tokens(encoder, firsts)

    return Fixed((pooling, count, filled.packing.max_length), (torch.cat(parts),), compute)
