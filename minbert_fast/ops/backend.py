"""The one place that chooses among the reference, C++ and Triton back ends."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.ops import modes, native

REFERENCE, CPU, TRITON = "reference", "cpu", "triton"


class Choice(NamedTuple):
    name: str
    detail: str  # The instruction set, or why the reference runs.


def forced_name() -> str:
    name = os.environ.get("MINBERT_BACKEND", "")
    if name not in ("", REFERENCE, CPU, TRITON):
        raise InputError(f"MINBERT_BACKEND is {name}; expected reference, cpu or triton")
    return name


def choose(device: torch.device, *dtypes: torch.dtype) -> Choice:
    """The back end for such tensors. A forced one that cannot run them is an error."""
    forced = forced_name()
    if forced == REFERENCE:
        return Choice(REFERENCE, "MINBERT_BACKEND asks for it")
    name = forced or (TRITON if device.type == "cuda" else CPU)
    try:
        return Choice(name, (_check_cpu if name == CPU else _check_triton)(device, dtypes))
    except native.Unavailable as reason:
        if forced:
            raise InputError(f"MINBERT_BACKEND={forced} cannot run: {reason}") from None
        return Choice(_reference_because(str(reason)), str(reason))


def name_for(first: Tensor, *others: Tensor) -> str:
    """The back end for an op's floating-point arguments."""
    for other in others:
        check_same_device(first, other)
    for tensor in (first, *others):
        if not modes.is_plain_or_traced(tensor):
            return _reference_because(f"an argument is {modes.describe(tensor)}")
    return _constant_name(first.device, first.dtype, *(other.dtype for other in others))


def check_same_device(first: Tensor, other: Tensor) -> None:
    if other.device != first.device:
        raise ValueError(f"tensors must share a device; got {first.device} and {other.device}")


@cache
def kernels(name: str, op: str) -> ModuleType:
    """An op's `forward` and `backward`, which fill outputs that the caller has allocated."""
    return import_module(f"minbert_fast.ops.{name}.{op}")


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@torch.compiler.assume_constant_result
def _constant_name(device: torch.device, *dtypes: torch.dtype) -> str:
    if reason := modes.transform_reason():
        return _reference_because(reason)
    return choose(device, *dtypes).name


@torch.compiler.assume_constant_result
def _reference_because(reason: str) -> str:
    warn_fallback(f"using the slower PyTorch reference, because {reason}")
    return REFERENCE


def _check_cpu(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str:
    if device.type != "cpu":
        raise native.Unavailable(f"the C++ kernels do not run on {device.type} tensors")
    _check_dtypes("the C++ kernels take", dtypes, (torch.float32, torch.bfloat16))
    return native.active_isa()


def _check_triton(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str:
    if problem := _triton_import_error():
        raise native.Unavailable(f"Triton does not import ({problem})")
    if triton_is_interpreted():
        # The interpreter's bf16 arithmetic is wrong, and it does not say so.
        _check_dtypes("Triton's interpreter takes", dtypes, (torch.float32, torch.float16))
        return "interpreted"
    if device.type != "cuda":
        raise native.Unavailable("Triton needs a GPU, or TRITON_INTERPRET=1")
    _check_dtypes("the Triton kernels take", dtypes, (torch.float32, torch.bfloat16, torch.float16))
    capability = _capability(device)
    if capability < (8, 0):
        raise native.Unavailable("Triton needs a GPU of compute capability 8.0 or later")
    return "sm_{}{}".format(*capability)


def _check_dtypes(
    subject: str, dtypes: tuple[torch.dtype, ...], allowed: tuple[torch.dtype, ...]
) -> None:
    for dtype in dtypes:
        if dtype not in allowed:
            raise native.Unavailable(f"{subject} {' or '.join(map(str, allowed))}, not {dtype}")


_capability = cache(torch.cuda.get_device_capability)


@cache
def _triton_import_error() -> str:
    try:
        import_module("triton")
    except ImportError as error:
        return str(error)
    return ""
