"""The one place that chooses among the back ends: C++, Triton, CUDA, torch's own, and reference."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.ops import modes, native, torch_internals

CPU, TRITON, CUDA = "cpu", "triton", "cuda"
# The reference is the kernels' definition, dropout masks included, and takes many small steps.
# The torch back end calls torch's own kernels, as transformers does.
REFERENCE, TORCH = "reference", "torch"
# What the kernels take, by the type of their device.
DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),
    "cuda": (torch.float32, torch.bfloat16, torch.float16),
}


class Choice(NamedTuple):
    name: str
    detail: str  # The instruction set, or why no kernel of ours runs.

    @property
    def has_kernels(self) -> bool:
        return self.name not in (REFERENCE, TORCH)


def forced_name() -> str:
    name = os.environ.get("MINBERT_BACKEND", "")
    if name not in ("", REFERENCE, TORCH, CPU, TRITON):
        raise InputError(f"MINBERT_BACKEND is {name}; expected cpu, triton, torch or reference")
    return name


def choose(device: torch.device, *dtypes: torch.dtype) -> Choice:
    """The ops' back end for such tensors."""
    choice = _first_that_runs([forced_name() or _usual_name(device)], device, dtypes)
    if choice.has_kernels or forced_name():
        return choice
    if device.type == "cpu" or torch.float64 in dtypes:
        return Choice(_reference_because(choice.detail), choice.detail)
    warn_fallback(f"using torch's own kernels, because {choice.detail}")
    return Choice(TORCH, choice.detail)


def _usual_name(device: torch.device) -> str:
    return TRITON if device.type == "cuda" else CPU


def choose_optimizer(device: torch.device, dtype: torch.dtype) -> Choice:
    """FusedAdamW's. Forcing Triton leaves a CPU its own kernel."""
    forced = forced_name()
    if device.type != "cuda" and forced in ("", TRITON):
        names = [CPU]
    else:
        names = [forced] if forced else [CUDA, TRITON]
    choice = _first_that_runs(names, device, (dtype,))
    if choice.has_kernels:
        return Choice(TRITON, "multi-tensor") if choice.name == TRITON else choice
    if forced not in (REFERENCE, TORCH):
        warn_fallback(f"FusedAdamW is using torch's AdamW kernel, because {choice.detail}")
    return choice


def _first_that_runs(
    names: list[str], device: torch.device, dtypes: tuple[torch.dtype, ...]
) -> Choice:
    """Or else the reference. A forced one that cannot run is an error."""
    for name in names:
        if name in (REFERENCE, TORCH):
            return Choice(name, "MINBERT_BACKEND asks for it")
        try:
            return Choice(name, _CHECKS[name](device, dtypes))
        except native.Unavailable as error:
            reason = str(error)
    if name == forced_name():
        raise InputError(f"MINBERT_BACKEND={name} cannot run: {reason}")
    return Choice(REFERENCE, reason)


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


@torch_internals.constant_result
def has_attention_kernel(name: str, device: torch.device) -> bool:
    """Before Ampere, Triton's products get no tensor cores, and torch's attention does."""
    if name == TRITON and _is_before_ampere(device):
        warn_fallback("attention is using torch's kernel, as ours needs compute capability 8.0")
        return False
    return name != TORCH


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@torch_internals.constant_result
def _constant_name(device: torch.device, *dtypes: torch.dtype) -> str:
    if reason := modes.transform_reason():
        return _reference_because(reason)
    return choose(device, *dtypes).name


@torch_internals.constant_result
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
    is_old = _is_before_ampere(device)
    if is_old and torch.bfloat16 in dtypes:
        raise native.Unavailable("this GPU has no bf16; use fp16")
    if problem := _triton_problem(device):
        raise native.Unavailable(problem)
    architecture = "sm_{}{}".format(*capability(device))
    return f"{architecture}, with torch's attention" if is_old else architecture


def _is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and capability(device) < (8, 0)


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


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def _triton_problem(device: torch.device) -> str:
    from minbert_fast.ops.triton.self_check import problem

    return problem(device)


@cache
def _triton_import_error() -> str:
    try:
        import_module("triton")
    except ImportError as error:
        return str(error)
    return ""
