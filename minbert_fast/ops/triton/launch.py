"""Starts a kernel, and names the kinds of value that kernels take."""

from typing import Any, TypeAlias

import torch
import triton.language as tl
from torch import Tensor

# Triton 3.6 refuses an alias from a `type` statement in a kernel's annotations.
# ruff: noqa: UP040
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

# Without a stated limit, ptxas may spill a few values so that one more block fits.
NO_SPILLS = {"maxnreg": 255}


def launch(kernel: Any, programs: int, first: Tensor, /, *arguments: Any, **options: Any) -> None:
    """Triton launches on the current device, which need not be the tensors'."""
    if programs:
        with torch.cuda.device_of(first):
            # Unless it is told, Triton warns that it will stop fusing multiplies and adds.
            kernel[(programs,)](first, *arguments, enable_fp_fusion=True, **options)
