"""Loads the compiled libraries, and mirrors the C types of `csrc/`."""

import ctypes
import os
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import minbert_fast
from minbert_fast.errors import InputError
from minbert_fast.ops import modes

_VECTOR_BITS = {"avx512": 512, "avx2": 256, "portable": 0}
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Unavailable(RuntimeError):
    """A library was not built, or cannot run here."""


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Array = _struct("Array", data=c_void_p, dtype=c_int32)
SizedArray = _struct("SizedArray", array=Array, size=c_int64)
Rows = _struct("Rows", count=c_int64, width=c_int64, chunk_rows=c_int64)
Dropout = _struct("Dropout", seed=c_uint64, threshold=c_int32, scale=c_float)
Norm = _struct("Norm", weight=Array, bias=Array, eps=c_float)
Lookup = _struct("Lookup", table=Array, ids=c_void_p)
Embeddings = _struct("Embeddings", word=Lookup, type=Lookup, position=Lookup)
Sequences = _struct("Sequences", offsets=c_void_p, count=c_int64, heads=c_int64, head_size=c_int64)
Operand = _struct(
    "Operand",
    parts=Array * 3,
    part_rows=c_int64,
    rows=c_int64,
    columns=c_int64,
    transposed=c_int32,
    precision=c_int32,
)
AdamWTensor = _struct(
    "AdamWTensor",
    param=Array,
    grad=Array,
    master=c_void_p,
    exp_avg=c_void_p,
    exp_avg_sq=c_void_p,
    max_exp_avg_sq=c_void_p,
    size=c_int64,
    grad_sign=c_float,
    decay=c_float,
    one_minus_beta1=c_float,
    beta2=c_float,
    one_minus_beta2=c_float,
    step_size=c_float,
    inv_sqrt_bias2=c_float,
    eps=c_float,
)


def pointer(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> c_void_p:
    if tensor is None:
        return c_void_p()
    if not modes.is_plain(tensor):
        raise ValueError(f"a native kernel cannot read {modes.describe(tensor)}")
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(
            f"a native kernel needs a contiguous {dtype} tensor; "
            f"got {tensor.dtype} with strides {tensor.stride()}"
        )
    return c_void_p(tensor.data_ptr())


def array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return Array()
    return Array(pointer(tensor, tensor.dtype), DTYPE_CODES[tensor.dtype])


def runnable_isas() -> list[str]:
    """The instruction sets that this processor has, widest first."""
    widest = _load_cpu("portable").minbert_widest_vector_bits()
    return [isa for isa, bits in _VECTOR_BITS.items() if bits <= widest]


def active_isa() -> str:
    return _choose_isa(os.environ.get("MINBERT_CPU_ISA", ""))


def cpu_library() -> ctypes.CDLL:
    return _load_cpu(active_isa())


@cache
def cuda_library(device: torch.device) -> ctypes.CDLL:
    library = _load("cuda", if_absent="nvcc was not found when the package was installed")
    library.minbert_cuda_probe.restype = library.minbert_cuda_adamw.restype = c_char_p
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
def _load_cpu(isa: str) -> ctypes.CDLL:
    library = _load(f"cpu_{isa}", if_absent="the C++ kernels are not built; run `make install`")
    # A symbol is also looked up in a library's dependencies, here libtorch_cpu.
    library.minbert_share_threads(ctypes.CDLL(torch._C.__file__).torch_parallel_for)
    library.minbert_sum_of_squares.restype = c_double
    return library


def _load(name: str, if_absent: str) -> ctypes.CDLL:
    # An editable install has two package folders: the source, and the built files.
    for folder in minbert_fast.__path__:
        if (path := Path(folder, "lib", f"{name}.so")).exists():
            try:
                return ctypes.CDLL(str(path))
            except OSError as error:
                raise Unavailable(f"{path.name} does not load: {error}") from error
    raise Unavailable(if_absent)
