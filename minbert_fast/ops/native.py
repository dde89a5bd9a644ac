"""Loads the compiled libraries, and hands them tensors."""

import ctypes
import os
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import minbert_fast
from minbert_fast.errors import InputError
from minbert_fast.ops import abi, modes, torch_internals


class Unavailable(RuntimeError):
    """A library was not built, or cannot run here."""


def pointer(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if not modes.is_plain(tensor):
        raise ValueError(f"a native kernel cannot read {modes.describe(tensor)}")
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(
            f"a native kernel needs a contiguous {dtype} tensor; "
            f"got {tensor.dtype} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return abi.Array()
    return abi.Array(pointer(tensor, dtype := tensor.dtype), abi.DTYPE_CODES[dtype])


def features() -> frozenset[str]:
    """Those of `abi.FEATURES` that this processor has."""
    bits = _load_cpu("portable").minbert_features()
    return frozenset(name for bit, name in enumerate(abi.FEATURES) if bits >> bit & 1)


def runnable_isas() -> list[str]:
    """The instruction sets that this processor has, widest first."""
    return [isa for isa in ("avx512", "avx2") if isa in features()] + ["portable"]


def active_isa() -> str:
    return _choose_isa(os.environ.get("MINBERT_CPU_ISA", ""))


def cpu_library() -> ctypes.CDLL:
    return _load_cpu(active_isa())


@cache
def cuda_library(device: torch.device) -> ctypes.CDLL:
    library = _load("cuda", if_absent="no nvcc compiled it when the package was installed")
    with torch.cuda.device(device):
        if error := library.minbert_cuda_probe():
            raise Unavailable(f"the CUDA library cannot run on {device}: {error.decode()}")
    return library


@cache
def _choose_isa(forced: str) -> str:
    runnable = runnable_isas()
    if forced and forced not in runnable:
        raise InputError(f"MINBERT_CPU_ISA is {forced}; this processor runs {', '.join(runnable)}")
    return forced or runnable[0]


@cache
def product_library(precision: str, unit: str) -> ctypes.CDLL:
    if unit == "amx" and not _load_cpu("portable").minbert_request_amx():
        raise Unavailable("the system does not let this process use AMX")
    return _load_threaded(f"product_{precision}_{unit}", "the compiler that built it is too old")


@cache
def _load_cpu(isa: str) -> ctypes.CDLL:
    return _load_threaded(f"cpu_{isa}", "the C++ kernels are not built; run `make install`")


def _load_threaded(name: str, if_absent: str) -> ctypes.CDLL:
    library = _load(name, if_absent)
    library.minbert_share_threads(torch_internals.parallel_for())
    return library


def _load(name: str, if_absent: str) -> ctypes.CDLL:
    # In a checkout Python imports the source, and the built files are in the installed folder.
    for folder in pkgutil.extend_path(minbert_fast.__path__, minbert_fast.__name__):
        if (path := Path(folder, "lib", f"{name}.so")).exists():
            return _open(path)
    raise Unavailable(if_absent)


def _open(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path.name} does not load: {error}") from error
    if not hasattr(library, "minbert_abi_version") or library.minbert_abi_version() != abi.VERSION:
        raise Unavailable(f"{path.name} was built from other sources; run `make install`")
    return abi.declare(library)
