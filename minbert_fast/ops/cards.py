"""Finds out, once, whether torch can use a GPU."""

import shutil
import warnings
from functools import cache

import torch

from minbert_fast.errors import InputError, first_line, warn_fallback

_HOST = torch.device("cpu")


def default_device(index: int | None = None) -> torch.device:
    """The GPU of that index, or the current one. Where it cannot be used, the CPU and a warning."""
    count = torch.cuda.device_count()  # It also counts a card whose driver is too old.
    if not count:
        if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
            warn_fallback(
                "running on the CPU, because this torch is built without CUDA; to use the GPU, "
                "install a build with it"
            )
        return _HOST
    if index is not None and index >= count:
        raise InputError(
            f"this rank needs GPU {index}, and torch sees {count}; start fewer ranks, or set "
            "DS_ACCELERATOR=cpu"
        )
    device = torch.device("cuda" if index is None else f"cuda:{index}")
    if problem := _problem(device):
        warn_fallback(f"running on the CPU, because {problem}")
        return _HOST
    return device


@cache
def _problem(device: torch.device) -> str:
    """Only a kernel that runs is proof: `is_available` is true of a card with no code in torch."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says the same in many lines.
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return _explained(first_line(error))
    return ""


def _explained(error: str) -> str:
    built = f"torch {torch.__version__}"
    if "no kernel image" in error:
        return (
            f"{built} has no code for this GPU; install a build of torch for the card's age, such "
            "as the one for CUDA 12.6 for a V100"
        )
    if "driver" in error.lower():
        return (
            f"the NVIDIA driver does not suit {built}; update the driver, or install a build of "
            "torch for the CUDA version that nvidia-smi shows"
        )
    return f"the GPU fails ({error}); nvidia-smi shows whether another program holds it"
