"""Replays the encoder as CUDA graphs. Their shapes are fixed, so batches are rounded up."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.encoder import packed
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.errors import warn_fallback
from minbert_fast.families.views import Encoder
from minbert_fast.ops import Packing, backend

_SMALLEST = 64
_BUCKETS_PER_DOUBLING = 4


def encode(encoder: Encoder, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """`packed.encode`, through graphs where the model's `graph_replay` is set."""
    if not getattr(encoder.module, "graph_replay", False):
        return packed.encode(encoder, tokens, rows)
    if reason := _eager_reason(encoder, tokens):
        warn_fallback(f"graph_replay has no effect, because {reason}")
        return packed.encode(encoder, tokens, rows)
    filled = _fill_bucket(tokens)
    if rows is None:
        states = _compiled()(encoder, filled)[: tokens.packing.tokens]
    else:
        states = _compiled()(encoder, filled, _pad(rows, _bucket(len(rows))))[: len(rows)]
    return states.clone()  # The next replay overwrites a graph's output.


def _eager_reason(encoder: Encoder, tokens: PackedTokens) -> str | None:
    model = encoder.module
    if (device := tokens.ids.device).type != "cuda":
        return "the model is not on a GPU"
    if tokens.onlookers is not None:
        return "padded positions are computed"
    if model.training and model.is_gradient_checkpointing:
        return "activation checkpointing is on"
    if backend.choose(device, model.dtype).name == backend.REFERENCE:
        return "the reference back end is running"
    return None


@cache
def _compiled() -> Callable[..., Tensor]:
    # One trace serves every size. torch records a graph for each size that it then meets.
    return torch.compile(packed.encode, fullgraph=True, dynamic=True, mode="reduce-overhead")


def _power_of_two(count: int) -> int:
    return 1 << (max(count, _SMALLEST) - 1).bit_length()


def _bucket(count: int) -> int:
    step = _power_of_two(count) // (2 * _BUCKETS_PER_DOUBLING)
    return max(count + -count % step, _SMALLEST)


def _fill_bucket(tokens: PackedTokens) -> PackedTokens:
    """Appends filler sequences. Nothing reads their states, so they add nothing to a gradient."""
    real = tokens.packing
    total, longest = _bucket(real.tokens), _power_of_two(real.max_length)
    # Enough for any remainder, so that their number follows from the batch size alone.
    fillers = len(real) // _BUCKETS_PER_DOUBLING + 1
    share, rest = divmod(total - real.tokens, fillers)
    lengths = [*real.lengths, *(share + (index < rest) for index in range(fillers))]
    packing = Packing(lengths, tokens.ids.device)
    packing.max_length = longest
    ids, types, positions = (_pad(x, total) for x in (tokens.ids, tokens.types, tokens.positions))
    return PackedTokens(ids, types, positions, packing)


def _pad(values: Tensor, count: int) -> Tensor:
    return F.pad(values.long(), (0, count - len(values)))
