"""Weight gradients' sums of squares, which our products find as they write them.

A write through `.data` leaves no trace on a tensor. So only a caller that owns the whole step, from
the backward pass to the norm, may rely on these.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from minbert_fast.ops import torch_internals


class _Note(NamedTuple):
    squares: float
    size: int
    version: int


class Notes:
    def __init__(self) -> None:
        self.by_storage: WeakKeyDictionary[UntypedStorage, _Note] = WeakKeyDictionary()

    def split(self, gradients: Iterable[Tensor]) -> tuple[float, list[Tensor]]:
        """The sum of squares of those that are as a product wrote them, and the others."""
        if not self.by_storage:  # As on a GPU.
            return 0.0, list(gradients)
        sharers = defaultdict(list)  # Q's, K's and V's gradients are parts of one product.
        for grad in gradients:
            sharers[None if grad.is_sparse else grad.untyped_storage()].append(grad)
        total, others = 0.0, []
        for storage, parts in sharers.items():
            note = None if storage is None else self.by_storage.get(storage)
            if note and _is_intact(note, parts):
                total += note.squares
            else:
                others += parts
        return total, others


# On a CPU, a backward pass runs on the thread that asks for it.
_active: ContextVar[Notes | None] = ContextVar("gradient_norms", default=None)


@contextmanager
def noting() -> Iterator[Notes]:
    token = _active.set(notes := Notes())
    try:
        yield notes
    finally:
        _active.reset(token)


def wants(grad: Tensor) -> bool:
    return _active.get() is not None and grad.dtype == torch.float32


def note(grad: Tensor, squares: float) -> None:
    if notes := _active.get():
        version = torch_internals.version_of(grad)
        notes.by_storage[grad.untyped_storage()] = _Note(squares, grad.numel(), version)


def _is_intact(note: _Note, parts: list[Tensor]) -> bool:
    is_whole = sum(part.numel() for part in parts) == note.size
    return is_whole and all(torch_internals.version_of(part) == note.version for part in parts)
