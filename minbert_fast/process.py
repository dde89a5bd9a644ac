"""The process's memory.

glibc hands every large block back to the kernel, so each step on a CPU would fault in ZeRO's
buffers afresh, page by page. The settings here change the whole process, so only commands make
them, never an import.
"""

import ctypes
import os
import platform
import resource
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From <malloc.h>.


def shrink_kernel_caches() -> None:
    """Call it before the first matrix product, when oneDNN reads its settings."""
    # Every step has a new token count, so oneDNN and torch would each cache 1,024 kernels that are
    # seldom used again. Strewn through the heap, they also split its free blocks.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never.


def peak_host_memory_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
