"""Memory for the kernels' large outputs on a CPU, kept from one step to the next.

glibc hands freed activations and gradients back to the system, so each step would fault them in
again, 4 KiB at a time. Tuning malloc would change the user's whole process; this pool does not.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from bisect import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

_SMALLEST = 1 << 17  # malloc keeps smaller blocks itself.
_SEGMENT = 1 << 30  # Address space: only the pages that get used take memory.


def zeroed_pages(size: int) -> memoryview:
    """Straight from the system, which gets them back with the last reference."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


class _Segment:
    def __init__(self, size: int) -> None:
        self._bytes = zeroed_pages(size)
        self._gaps = [(0, size)]
        self._taken: dict[int, tuple[object, int, int]] = {}  # By the id of a weak reference.
        # A tensor can die on any thread, even inside `take`, so its death only appends here.
        self._freed: list[object] = []

    def take(self, size: int) -> memoryview | None:
        """The lowest gap that fits, which keeps the used pages few."""
        while self._freed:
            self._merge(*self._taken.pop(id(self._freed.pop()))[1:])
        for index, (start, end) in enumerate(self._gaps):
            if (stop := start + size) <= end:
                self._gaps[index : index + 1] = [(stop, end)] if stop < end else []
                block = self._bytes[start:stop]
                watcher = weakref.ref(block, self._freed.append)
                self._taken[id(watcher)] = watcher, start, stop
                return block
        return None

    def is_empty(self) -> bool:
        return self._gaps == [(0, len(self._bytes))]

    def _merge(self, start: int, end: int) -> None:
        gaps, index = self._gaps, bisect(self._gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            start = gaps.pop(index := index - 1)[0]
        gaps.insert(index, (start, end))


_segments: list[_Segment] = []
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def empty(
    like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A contiguous tensor on `like`'s device, by default of its shape and dtype."""
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    is_real = like.is_cpu and type(like) in (Tensor, torch.nn.Parameter)
    # In deterministic mode torch fills fresh tensors, so that a read of unwritten memory shows.
    is_pooled = is_real and not torch.are_deterministic_algorithms_enabled()
    if not is_pooled or (size := math.prod(shape) * dtype.itemsize) < _SMALLEST:
        return like.new_empty(shape, dtype=dtype)
    flat = torch.frombuffer(_take(size + -size % 64), dtype=dtype, count=size // dtype.itemsize)
    # Not a view: autograd restricts writes to a view that an op returns.
    return flat.resize_(tuple(shape))


def _take(size: int) -> memoryview:
    with _lock:
        while True:
            for segment in _segments:
                if (block := segment.take(size)) is not None:
                    return block
            # Any that is empty is too small, and ever larger requests would pile them up.
            _segments[:] = [segment for segment in _segments if not segment.is_empty()]
            _segments.append(_Segment(max(size, _SEGMENT)))
