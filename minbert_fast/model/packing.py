"""From tokenised texts to the encoder's input."""

from typing import Any

import numpy as np
import torch

from minbert_fast.data.tokens import Sequences
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.families import of_config
from minbert_fast.ops import Packing


def pack(sequences: Sequences, config: Any) -> PackedTokens:
    """For the model of that config, on the host."""
    family = of_config(config)
    columns = sequences.ids, sequences.types, sequences.positions(family.position_origin(config))
    ids, types, positions = (torch.from_numpy(column.astype(np.int64)) for column in columns)
    if family.token_types(config) <= 1:  # As in RoBERTa, even for a pair.
        types = torch.zeros_like(types)
    return PackedTokens(ids, types, positions, Packing(sequences.lengths.tolist()))
