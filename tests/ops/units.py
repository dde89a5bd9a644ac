"""Every unit that multiplies matrices: on the processor if it has the instructions, and always on
an emulation of them."""

import ctypes
import platform
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from minbert_fast.ops import abi, native, torch_internals
from minbert_fast.ops.cpu import units
from tests.models import ROOT

EMULATED = Path(__file__).parent / "emulated"
COMMON_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", f"-I{ROOT / 'csrc'}"]
SUPPORT = [ROOT / "csrc/product/activation.cpp", ROOT / "csrc/cpu/runtime.cpp"]
# What the compiler would define for each. AVX2 needs no emulation.
_MACROS = {
    "fp32 on avx512": ["__AVX512F__"],
    "bf16 on avx512": ["__AVX512F__", "__AVX512BF16__"],
    "bf16 on amx": ["__AVX512F__", "__AVX512BF16__", "__AMX_TILE__"],
    "int8 on avx_vnni": ["__AVX2__", "__AVXVNNI__"],
    "int8 on avx512": ["__AVX512F__"],
    "int8 on avx512_vnni": ["__AVX512F__", "__AVX512VNNI__"],
    "int8 on amx": ["__AVX512F__", "__AMX_TILE__"],
}


class Emulated:
    """Not a `Unit`: that tuple would equal the real one, and pytest would reuse its fixture."""

    def __init__(self, unit):
        self._unit, self.is_narrow = unit, unit.is_narrow

    def library(self):
        return _compiled(self._unit.precision, *_MACROS[str(self._unit)])


@cache
def _compiled(precision, *macros):
    defined = [f"-D{x}" for x in (*macros, "MINBERT_EMULATED", f"MINBERT_{precision.upper()}")]
    flags = [*COMMON_FLAGS, *defined, f"-I{EMULATED}", "-shared", "-fPIC", "-w"]
    # As in the real build. Otherwise all the libraries would share one copy of a static variable.
    flags.append("-fvisibility=hidden")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "emulated.so")
        sources = [ROOT / "csrc/product/product.cpp", ROOT / "csrc/frozen/layer.cpp", *SUPPORT]
        subprocess.run(["c++", *flags, *sources, "-o", path], check=True)
        library = abi.declare(ctypes.CDLL(path))
    library.minbert_share_threads(torch_internals.parallel_for())
    return library


def every_unit(*precisions):
    """Parameters of (unit, precision)."""
    for precision in precisions:
        for unit in units.UNITS[precision]:
            name = f"{unit}-{str(precision).removeprefix('torch.')}"
            yield pytest.param((unit, precision), id=name)
            if str(unit) in _MACROS:
                emulated = Emulated(unit), precision
                yield pytest.param(emulated, id=f"emulated {name}", marks=pytest.mark.slow)


@contextmanager
def using(unit):
    """Whether or not this processor would choose it."""
    if isinstance(unit, Emulated) and platform.machine() != "x86_64":
        pytest.skip("the emulation takes the place of an x86 header")
    if not isinstance(unit, Emulated) and unit.needs not in native.features():
        pytest.skip(f"this processor has no {unit.needs}")
    try:
        unit.library()
    except native.Unavailable as reason:
        pytest.skip(str(reason))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "chosen", lambda _: unit)
        patch.setattr(units, "for_frozen_weights", lambda _: unit)
        yield
