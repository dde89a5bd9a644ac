"""Keeps freed memory in the process.

glibc hands every large block back to the kernel, so each step on a CPU would fault in its
activations and gradients afresh, page by page. This changes the whole process, so only the
training command does it, never an import.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From <malloc.h>.


def keep_freed_memory() -> None:
    """Call it before the first matrix product, when oneDNN reads its settings."""
    # Every step has a new token count, so oneDNN and torch would each cache 1,024 kernels that are
    # seldom used again. Strewn through the heap, they also split its free blocks.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never.
