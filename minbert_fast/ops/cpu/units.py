"""Chooses the instructions that multiply matrices on this processor."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch

from minbert_fast.errors import warn_fallback
from minbert_fast.ops import native


class Unit(NamedTuple):
    """One library of csrc/product."""

    precision: str
    name: str
    needs: str  # One of `abi.FEATURES`.
    isa: str  # `MINBERT_CPU_ISA` must allow it.
    is_narrow: bool = False  # As in `int8.quantise`.

    def __str__(self) -> str:
        return f"{self.precision} on {self.name}"

    def library(self) -> ctypes.CDLL:
        return native.product_library(self.precision, self.name)


_FP32 = (Unit("fp32", "avx512", "avx512", "avx512"), Unit("fp32", "avx2", "avx2", "avx2"))
# The fastest comes first. The fp32 units round their operands when they stand in for bf16 ones.
UNITS = {
    torch.float32: _FP32,
    torch.bfloat16: (
        Unit("bf16", "amx", "amx", "avx512"),
        Unit("bf16", "avx512", "avx512_bf16", "avx512"),
        *_FP32,
    ),
    torch.int8: (
        Unit("int8", "amx", "amx", "avx512"),
        Unit("int8", "avx512_vnni", "avx512_vnni", "avx512"),
        Unit("int8", "avx_vnni", "avx_vnni", "avx2"),
        Unit("int8", "avx512", "avx512", "avx512", is_narrow=True),
        Unit("int8", "avx2", "avx2", "avx2", is_narrow=True),
        Unit("int8", "arm_dot", "arm_dot", "portable"),
    ),
}


def runnable(precision: torch.dtype, isa: str) -> list[Unit]:
    isas = native.runnable_isas()
    allowed = isas[isas.index(isa) :]
    return [x for x in UNITS[precision] if x.needs in native.features() and x.isa in allowed]


def chosen(precision: torch.dtype) -> Unit | None:
    """None where we have no product, or where torch's is faster."""
    return _choose(precision, native.active_isa())


def for_frozen_weights(precision: torch.dtype) -> Unit | None:
    """Here ours has nothing to pack but the tokens, and torch's would pack the weights too."""
    return _fastest(precision, native.active_isa())


@cache
def _choose(precision: torch.dtype, isa: str) -> Unit | None:
    # In fp32 torch calls MKL, which is near the peak on Intel's processors alone.
    if precision == torch.float32 and "amd" not in native.features():
        return None
    return _fastest(precision, isa)


def _fastest(precision: torch.dtype, isa: str) -> Unit | None:
    features = native.features()
    for unit in runnable(precision, isa):
        if precision == torch.bfloat16 and unit in _FP32 and "avx512_bf16" in features:
            return None
        try:
            unit.library()
        except native.Unavailable as reason:
            warn_fallback(f"not multiplying in {unit}, because {reason}")
        else:
            return unit
    return None
