"""Decides which calls of an encoder are replayed as CUDA graphs, and keeps each model's graphs.

A model's `graph_replay` is True, False or None. None replays where that is likely to pay.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from minbert_fast.encoder import packed
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.encoder.replays import Call, Replays
from minbert_fast.encoder.snapshot import Snapshot
from minbert_fast.errors import log_once, warn_fallback
from minbert_fast.families.views import Encoder
from minbert_fast.ops import backend, modes, torch_internals
from minbert_fast.ops.recording import card_bytes

# A larger batch keeps its card busy without a graph, as a card's speed goes with its memory.
_BATCHS_SHARE_OF_THE_CARD = 1 / 8
_KEPT_WIDTHS = 20  # What a layer keeps of a token for its backward pass, in hidden states.
_MOST_MOVES = 8  # Of the weights. Each move makes every graph useless.


@dataclass(frozen=True)
class _Kept:
    replays: Replays
    memory: Hashable
    most_tokens: int
    moves: int


# Not an attribute of the model, so that copies and pickles leave them behind.
_kept: WeakKeyDictionary[nn.Module, _Kept] = WeakKeyDictionary()


def encode(encoder: Encoder, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """`packed.encode`, through graphs where they serve."""
    states = None if torch.compiler.is_compiling() else _replayed(encoder, tokens, rows)
    return packed.encode(encoder, tokens, rows) if states is None else states


def pass_over(encoder: Encoder, reason: str) -> None:
    """For a call that no graph can hold."""
    words = encoder.words.weight
    if not torch.compiler.is_compiling() and is_on(encoder.module, words.device, words.dtype):
        _say_why_not(encoder.module, reason)


def setting(model: nn.Module) -> bool | None:
    return getattr(model, "graph_replay", None)


def is_on(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """As far as the setting and the card decide. Only our kernels read lengths on the device."""
    if setting(model) is not None and not setting(model):
        return False
    if device.type != "cuda":
        reason = "the model is not on a GPU"
    elif not (choice := backend.choose(device, dtype)).has_kernels:
        reason = f"the {choice.name} back end is running"
    elif not backend.has_attention_kernel(choice.name, device):
        reason = "attention is using torch's kernel"
    elif setting(model) or threading.current_thread() is threading.main_thread():
        return True
    else:  # During a recording, another thread's random draw or wait for the card would fail.
        say(model, "graph_replay is off outside the main thread, unless it is set to True")
        return False
    if setting(model):
        _say_why_not(model, reason)
    return False


def say(model: nn.Module, message: str) -> None:
    """A warning only if graphs were asked for, as a program may turn those into errors."""
    (warn_fallback if setting(model) else log_once)(message)


def _say_why_not(model: nn.Module, reason: str) -> None:
    say(model, f"graph_replay has no effect, because {reason}")


def most_tokens(model: Any, device: torch.device, dtype: torch.dtype) -> int:
    """Of a batch that is replayed by default. The graphs hold gradients and cast weights too."""
    room = _BATCHS_SHARE_OF_THE_CARD * card_bytes(device)
    room -= sum(x.nbytes + x.numel() * dtype.itemsize for x in model.parameters())
    widths = _KEPT_WIDTHS * model.config.num_hidden_layers
    return int(room / (widths * model.config.hidden_size * dtype.itemsize))


def release(model: nn.Module) -> None:
    _kept.pop(model, None)


def _replayed(encoder: Encoder, tokens: PackedTokens, rows: Tensor | None) -> Tensor | None:
    model, device, dtype = encoder.module, tokens.ids.device, encoder.words.weight.dtype
    if device.type == "cuda" and torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    if not is_on(model, device, dtype):
        if device.type != "cuda" or setting(model) is not None:  # Not just for another thread.
            release(model)
        return None
    if not tokens.packing.tokens or encoder.layers[0].is_int8:
        return None
    if reason := _call_reason(encoder, tokens) or (snapshot := Snapshot(encoder)).unfit_reason:
        _say_why_not(model, reason)
        return None
    kept = _kept.get(model)
    if kept is None or kept.memory != snapshot.memory:
        moves = 0 if kept is None else kept.moves + 1
        limit = most_tokens(model, device, dtype)
        kept = _kept[model] = _Kept(Replays(device), snapshot.memory, limit, moves)
    if kept.moves > _MOST_MOVES:
        _say_why_not(model, "the weights keep moving in memory")
        return None
    if not setting(model) and tokens.packing.tokens > kept.most_tokens:
        return None
    call, recorder = Call(snapshot, tokens, rows), kept.replays.recorder
    if call not in kept.replays and (reason := recorder.full_reason(not setting(model))):
        _say_why_not(model, reason)
        return None
    return kept.replays.encode(call)


def _call_reason(encoder: Encoder, tokens: PackedTokens) -> str | None:
    device = tokens.ids.device
    if tokens.onlookers is not None:
        return "padded positions are computed"
    if encoder.holders:
        return "ZeRO stage 3 gathers the weights anew for each call"
    if encoder.recomputes and encoder.module.training:
        return "activation checkpointing is on"
    if torch_internals.has_saved_tensor_hooks():
        return "saved tensors have hooks, as within a checkpoint"
    if torch_internals.is_dispatch_watched() or torch.is_anomaly_enabled():
        return "each operation is being watched"
    if torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return "the call is not on the default stream"
    return modes.transform_reason()
