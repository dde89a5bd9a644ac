"""Mirrors the types and functions that the libraries of `csrc/` export."""

import ctypes
import struct
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch

VERSION = 4  # kAbiVersion, in csrc/common/abi.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ACTIVATIONS = ("gelu", "gelu_tanh", "relu")  # Activation, in csrc/cpu/forward.h.
# The bits of minbert_features, in csrc/cpu/features.cpp.
FEATURES = ("amd", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx", "arm_dot")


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
Window = _struct("Window", reach=c_int64)
ByDistance = _struct("ByDistance", data=c_void_p, span=c_int64)
Operand = _struct(
    "Operand",
    parts=Array * 3,
    part_rows=c_int64,
    rows=c_int64,
    columns=c_int64,
    transposed=c_int32,
    activated=c_int32,
    spared=c_int32,
    precision=c_int32,
)
Output = _struct(
    "Output",
    array=Array,
    bias=c_void_p,
    gelu_inputs=Array,
    rows=c_int64,
    columns=c_int64,
    measured=c_int32,
)
FrozenLinear = _struct(
    "FrozenLinear",
    packed=c_void_p,
    bias=c_void_p,
    balance=c_void_p,
    outputs=c_int64,
    inputs=c_int64,
)
FrozenLayer = _struct(
    "FrozenLayer",
    query_key_value=FrozenLinear,
    attention_output=FrozenLinear,
    expansion=FrozenLinear,
    contraction=FrozenLinear,
    attention_norm=Norm,
    feed_forward_norm=Norm,
    final_norm=Norm,
    window=Window,
    head_size=c_int64,
    activation=c_int32,
    is_pre_norm=c_int32,
    is_gated=c_int32,
)
FrozenBatch = _struct(
    "FrozenBatch",
    offsets=c_void_p,
    sequences=c_int64,
    bias=ByDistance,
    cosines=c_void_p,
    sines=c_void_p,
    states=c_void_p,
    wanted=c_void_p,
    wanted_count=c_int64,
    out=c_void_p,
    workspace=c_void_p,
    threads=c_int64,
)
ForwardKernels = _struct(
    "ForwardKernels",
    attention_forward=c_void_p,
    rotary=c_void_p,
    layer_norm_forward=c_void_p,
    bias_activation_forward=c_void_p,
    gate_forward=c_void_p,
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
ADAMW_TENSOR = struct.Struct("PiPi4Pq8f")  # The same, which this fills several times as fast.

# Each function's result, and then its arguments. No library has them all.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "abi_version": (c_int32,),
    "share_threads": (None, c_void_p),
    "features": (c_int32,),
    "request_amx": (c_int32,),
    "attention_forward": (None, Sequences, Window, ByDistance, Array, Dropout, Array, c_void_p),
    "attention_backward": (
        *(None, Sequences, Window, ByDistance),
        *(Array, Array, Array, c_void_p, Dropout, Array, ByDistance),
    ),
    "rotary": (None, Rows, c_int64, Array, c_void_p, c_void_p, c_float, Array),
    "bias_activation_forward": (None, Rows, c_int32, Array, Array, Array),
    "bias_activation_backward": (None, Rows, c_int32, Array, Array, Array, Array, c_void_p),
    "gate_forward": (None, Rows, c_int32, Array, Dropout, Array),
    "gate_backward": (None, Rows, c_int32, Array, Array, Dropout, Array),
    "layer_norm_forward": (None, Rows, Array, Array, Array, Norm, Dropout, Array),
    "layer_norm_backward": (None, Rows, *[Array] * 4, Norm, Dropout, Array, Array, c_void_p),
    "embedding_forward": (None, Rows, Embeddings, Norm, Dropout, Array),
    "embedding_backward": (None, Rows, Array, Embeddings, Norm, Dropout, c_void_p, c_void_p),
    "product_workspace_bytes": (c_int64, Operand),
    "product": (c_double, Operand, Operand, Output, c_void_p, c_int64),
    "frozen_bytes": (c_int64, ctypes.POINTER(FrozenLinear)),
    "freeze": (None, ctypes.POINTER(FrozenLinear), Operand),
    "frozen_layer": (None, *map(ctypes.POINTER, (ForwardKernels, FrozenLayer, FrozenBatch))),
    "spin_dot_products": (c_int64, c_int64),
    "adamw": (None, ctypes.POINTER(AdamWTensor), c_int64, c_float),
    "adamw_rows": (None, AdamWTensor, c_int64, c_void_p, c_void_p, c_float),
    "sum_of_squares": (c_double, ctypes.POINTER(SizedArray), c_int64),
    "cuda_probe": (c_char_p,),
    "cuda_adamw": (c_char_p, ctypes.POINTER(AdamWTensor), c_int64, c_void_p, c_void_p),
}


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    """Makes ctypes check and convert the arguments of each function that the library has."""
    for name, (result, *arguments) in SIGNATURES.items():
        if function := getattr(library, f"minbert_{name}", None):
            function.restype, function.argtypes = result, arguments
    return library
