"""Packed weights for an accelerated model, whose user has said that they do not change."""

import threading
from typing import Any

import torch
from torch import Tensor

from minbert_fast.encoder import frozen
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.errors import warn_fallback
from minbert_fast.families.views import Encoder
from minbert_fast.ops import torch_internals

PROMISE = "_minbert_promise"  # An attribute of transformers' model.


class Promise:
    """It packs them again after any change that torch records, and after any training call. A
    write through `.data` leaves no trace, which is why it must be asked for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._packed: frozen.FrozenEncoder | None = None
        self._marks: list[Any] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Promise, ()

    @torch.compiler.disable
    def encode(self, encoder: Encoder, tokens: PackedTokens, rows: Tensor | None) -> Tensor | None:
        """None where the usual path must compute it."""
        if encoder.module.training or torch.is_grad_enabled():
            self._packed = None
            return None
        precision = _precision(encoder)
        reason = "padded positions are computed too" if tokens.onlookers else None
        if torch_internals.is_dispatch_watched():
            reason = "a tracer or a dispatch mode is active"
        marks = [precision, *_marks(encoder)]
        with self._lock:
            if not reason and (self._packed is None or marks != self._marks):
                self._packed, self._marks = None, marks
                if not (reason := frozen.obstacle(encoder, precision)):
                    self._packed = frozen.FrozenEncoder(encoder, precision)
            packed = self._packed
        if reason or packed is None:
            warn_fallback(f"frozen has no effect, because {reason}")
            return None
        return packed.encode(tokens, rows, encoder)


def _precision(encoder: Encoder) -> torch.dtype:
    if encoder.layers[0].is_int8:
        return torch.int8
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return encoder.words.weight.dtype


def _marks(encoder: Encoder) -> list[Any]:
    tensors = (x for module in frozen.copied_modules(encoder) for x in module.parameters())
    shape = [(x.activation, x.attention.window, x.attention.head_size) for x in encoder.layers]
    return [*shape, *map(torch_internals.write_mark, tensors)]
