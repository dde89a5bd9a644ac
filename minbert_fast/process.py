"""What belongs to the whole process. Only a command changes it for good."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From <malloc.h>.
_LARGE_BLOCK = 1 << 20


def tune_memory(ranks: int = 1) -> None:
    """For training on a CPU. Call it before the first product, when oneDNN reads its settings."""
    # Every step has a new token count, so oneDNN and torch would each cache 1,024 kernels that are
    # seldom used again. Strewn through the heap, they also split its free blocks.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
    if ranks == 1:
        keep_freed_memory()
    else:
        # The buffers that ranks exchange would strew the heap with as much again as ZeRO holds.
        _tell_glibc(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def keep_freed_memory() -> None:
    """glibc hands every large block back to the kernel, so each step on a CPU would fault in its
    buffers afresh, page by page."""
    _tell_glibc(_M_MMAP_MAX, 0)
    _tell_glibc(_M_TRIM_THRESHOLD, -1)  # Never.


def _tell_glibc(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


@contextmanager
def kept_environment() -> Iterator[None]:
    """Libraries set variables as they are imported. Keep it short: it undoes other threads' too."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def peak_host_memory_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
