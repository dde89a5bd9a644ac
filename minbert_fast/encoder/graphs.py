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
from minbert_fast.ops import Packing, backend, torch_internals

_SMALLEST = 64
_BUCKETS_PER_DOUBLING = 4
# Training and evaluation, each set of frozen weights and each way to pool take a trace of their
# own, so a run of several stages passes torch's limit of eight.
_MOST_TRACES = 128


def encode(encoder: Encoder, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """`packed.encode`, through graphs where the model's `graph_replay` is set."""
    if not getattr(encoder.module, "graph_replay", False):
        return packed.encode(encoder, tokens, rows)
    if reason := _eager_reason(encoder, tokens):
        warn_fallback(f"graph_replay has no effect, because {reason}")
        return packed.encode(encoder, tokens, rows)
    more_rows = None if rows is None else _pad(rows, _bucket(len(rows)))
    try:
        with torch_internals.allowing_traces(_MOST_TRACES):
            states = _compiled()(encoder, fill_bucket(tokens), more_rows)
    except torch_internals.trace_limit_error():
        warn_fallback(f"graph_replay has no effect on a pass beyond its first {_MOST_TRACES} kinds")
        return packed.encode(encoder, tokens, rows)
    # The next replay overwrites a graph's output.
    return states[: tokens.packing.tokens if rows is None else len(rows)].clone()


def kernel_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no graph can hold the encoder there. Only our kernels read lengths on the device."""
    if device.type != "cuda":
        return "the model is not on a GPU"
    choice = backend.choose(device, dtype)
    if not choice.has_kernels:
        return f"the {choice.name} back end is running"
    if not backend.has_attention_kernel(choice.name, device):
        return "attention is using torch's kernel"
    return None


def _eager_reason(encoder: Encoder, tokens: PackedTokens) -> str | None:
    model = encoder.module
    if reason := kernel_reason(tokens.ids.device, model.dtype):
        return reason
    if tokens.onlookers is not None:
        return "padded positions are computed"
    if model.training and encoder.recomputes:
        return "activation checkpointing is on"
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


def fill_bucket(tokens: PackedTokens) -> PackedTokens:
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
