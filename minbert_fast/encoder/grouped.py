"""Packed tokens in and out, through an encoder's own `forward` on groups of like length."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from minbert_fast.encoder.packed import PackedTokens

# An attribute of the model. Under ZeRO 3, every rank must make as many calls as the others.
IN_ONE_CALL = "_minbert_in_one_call"
# The padded tokens that take as long as one more call does.
_CALL_COST = {"cpu": 128, "cuda": 4096}
_STAND_IN_LENGTH = 4


def stock_note(reason: str) -> str:
    return f"the encoder runs its own forward pass, on texts grouped by length, because {reason}"


def encode(model: Any, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """As `packed.encode`."""
    lengths, device = np.array(tokens.packing.lengths, np.int64), tokens.ids.device
    if not lengths.sum():  # Under ZeRO, a rank with no rows still takes part.
        ids = tokens.ids.new_zeros(1, _STAND_IN_LENGTH)
        return _call(model, ids, ids, ids == 0)[0, :0]
    cost = np.inf if getattr(model, IN_ONE_CALL, False) else _CALL_COST.get(device.type, np.inf)
    starts, parts, places = np.cumsum(lengths) - lengths, [], []

    def send(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    for group in by_length(lengths, cost):
        columns = np.arange(lengths[group].max())
        is_real = columns < lengths[group, None]
        grid = (starts[group, None] + columns) * is_real
        index = send(grid)
        states = _call(model, tokens.ids[index], tokens.types[index], send(is_real))
        parts.append(states.flatten(0, 1).index_select(0, send(np.flatnonzero(is_real))))
        places.append(grid[is_real])
    order = send(np.argsort(np.concatenate(places)))
    return torch.cat(parts).index_select(0, order if rows is None else order[rows])


def by_length(lengths: np.ndarray, call_cost: float) -> list[np.ndarray]:
    """From the longest down. A group ends where a new one would save more padding than it costs."""
    order = np.argsort(-lengths, kind="stable")
    starts = [0]
    for place, row in enumerate(order):
        if (lengths[order[starts[-1]]] - lengths[row]) * (len(order) - place) > 2 * call_cost:
            starts.append(place)
    return np.split(order, starts[1:])


def _call(model: Any, ids: Tensor, types: Tensor, is_real: Tensor) -> Tensor:
    config = model.config
    inputs = {
        "input_ids": ids.masked_fill(~is_real, getattr(config, "pad_token_id", None) or 0),
        "attention_mask": is_real.long(),
    }
    if getattr(config, "type_vocab_size", 1) > 1:
        inputs["token_type_ids"] = types * is_real
    return model(**inputs)[0]
