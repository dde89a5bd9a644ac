"""The one place that chooses among the reference, C++, Triton and CUDA back ends."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.ops import modes, native, torch_internals

REFERENCE, CPU, TRITON, CUDA = "reference", "cpu", "triton", "cuda"
# What the kernels take, by the type of their device.
DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),
    "cuda": (torch.float32, torch.bfloat16, torch.float16),
}


class Choice(NamedTuple):
    name: str
    detail: str  # The instruction set, or why the reference runs.


def forced_name() -> str:
    name = os.environ.get("MINBERT_BACKEND", "")
    if name not in ("", REFERENCE, CPU, TRITON):
        raise InputError(f"MINBERT_BACKEND is {name}; expected reference, cpu or triton")
    return name


def choose(device: torch.device, *dtypes: torch.dtype) -> Choice:
    """The ops' back end for such tensors."""
    name = forced_name() or (TRITON if device.type == "cuda" else CPU)
    return _choose(name, device, dtypes, _reference_because)


def choose_optimizer(device: torch.device, dtype: torch.dtype) -> Choice:
    """FusedAdamW's. Triton has no optimizer: forcing it leaves each device its own kernel."""
    name = forced_name()
    if name in ("", TRITON):
        name = CUDA if device.type == "cuda" else CPU
    return _choose(name, device, (dtype,), warn_of_torchs_adamw)


def warn_of_torchs_adamw(reason: str) -> None:
    warn_fallback(f"FusedAdamW is using torch's AdamW kernel, because {reason}")


def _choose(
    name: str, device: torch.device, dtypes: tuple[torch.dtype, ...], warn: Callable[[str], object]
) -> Choice:
    """`name` if it can run, and else the reference. A forced one that cannot run is an error."""
    if name == REFERENCE:
        return Choice(REFERENCE, "MINBERT_BACKEND asks for it")
    try:
        return Choice(name, _CHECKS[name](device, dtypes))
    except native.Unavailable as reason:
        if name == forced_name():
            raise InputError(f"MINBERT_BACKEND={name} cannot run: {reason}") from None
        warn(str(reason))
        return Choice(REFERENCE, str(reason))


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
    return torch_internals.has_avx512_bf16() or torch_internals.has_amx()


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
    _check_dtypes("the C++ kernels take", dtypes, DTYPES["cpu"])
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
    _check_dtypes("the Triton kernels take", dtypes, DTYPES["cuda"])
    capability = _capability(device)
    if capability < (8, 0):
        raise native.Unavailable("Triton needs a GPU of compute capability 8.0 or later")
    return "sm_{}{}".format(*capability)


def _check_cuda(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str:
    _check_dtypes("the CUDA kernel takes", dtypes, DTYPES["cuda"])
    native.cuda_library(device)
    return "multi-tensor"


def _check_dtypes(
    subject: str, dtypes: tuple[torch.dtype, ...], allowed: tuple[torch.dtype, ...]
) -> None:
    for dtype in dtypes:
        if dtype not in allowed:
            raise native.Unavailable(f"{subject} {' or '.join(map(str, allowed))}, not {dtype}")


_CHECKS = {CPU: _check_cpu, TRITON: _check_triton, CUDA: _check_cuda}
_capability = cache(torch.cuda.get_device_capability)


@cache
def _triton_import_error() -> str:
    try:
        import_module("triton")
    except ImportError as error:
        return str(error)
    return ""
