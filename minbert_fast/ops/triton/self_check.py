"""Whether Triton's row kernels compile here, and give the reference's results on a card."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from minbert_fast.errors import first_line
from minbert_fast.ops import _activation, _embedding, _layer_norm, backend

_ROWS, _WIDTH, _EPS, _RATE = 11, 96, 1e-5, 0.1
_TOLERANCE = 1e-4  # Of a result's norm. fp32's rounding is a thousandth of that.


def problem(device: torch.device) -> str:
    """Empty if there is none. Otherwise it says how to mend it."""
    if missing := _missing_tool():
        return missing
    # A new thread has none of the caller's modes, such as autocast, no_grad or a tracer.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(kernel_problem, device).result()


def _missing_tool() -> str:
    """Triton builds a Python extension as it starts."""
    if not any(map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))):
        return "Triton finds no C compiler; install gcc, or name one in CC"
    # As Triton does. Debian's default scheme points elsewhere.
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton finds no Python.h; install Python's headers, such as python3-dev"
    return ""


def kernel_problem(device: torch.device) -> str:
    way_out = "another version of torch brings another Triton"
    try:
        for name, inputs, actual, expected in _cases(device):
            pairs = zip(_both_passes(actual, inputs), _both_passes(expected, inputs), strict=True)
            if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs):
                return f"Triton's {name} kernel gives wrong results on this GPU; {way_out}"
    except Exception as error:  # A compiler, an assembler or the driver may raise anything.
        return f"Triton does not run here ({first_line(error)}); {way_out}"
    return ""


def _cases(device: torch.device) -> Iterator[tuple[str, list[Tensor], Tensor, Tensor]]:
    rng, name = torch.Generator().manual_seed(0), backend.TRITON

    def leaves(*shape: int) -> list[Tensor]:
        values = torch.randn(3, *shape, generator=rng, device="cpu", dtype=torch.float32)
        return [each.to(device).requires_grad_() for each in values]

    tables, vectors = leaves(_ROWS, _WIDTH), leaves(_WIDTH)
    (x, residual, _), (x_bias, weight, bias) = tables, vectors
    ids = torch.randint(_ROWS, (3, _ROWS), generator=rng, device="cpu").to(device)
    seed = torch.tensor(1, device=device)
    actual = _activation._forward(x, bias, "gelu", name)
    yield "GELU", [x, bias], actual, _activation.reference(x, bias)
    inputs = [x, x_bias, residual, weight, bias]
    actual = _layer_norm._forward(*inputs, seed, _EPS, _RATE, name)
    yield "LayerNorm", inputs, actual, _layer_norm._fused_reference(_EPS, _RATE, seed, *inputs)
    inputs = [*tables, weight, bias]
    actual = _embedding._forward(*inputs, ids, seed, _EPS, _RATE, name, [-1] * 3)
    expected = _embedding.reference(
        ids.unbind(), tables, weight, bias, _EPS, _RATE, seed, [None] * 3
    )
    yield "embedding", inputs, actual, expected


def _both_passes(out: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), inputs)]
