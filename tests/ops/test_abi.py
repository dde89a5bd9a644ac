"""Python's side of the C ABI is that of the sources."""

import ctypes
import re

import pytest
import torch

from minbert_fast.errors import FallbackWarning
from minbert_fast.ops import abi, backend, native
from tests.models import ROOT

SOURCE = "".join(path.read_text() for path in sorted(ROOT.glob("csrc/*/*")))
EXPORTS = re.findall(r"^MINBERT_EXPORT (.+?) minbert_(\w+)\(([^)]*)\)", SOURCE, re.MULTILINE)
SCALARS = {
    "void": None,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
    "ParallelFor": ctypes.c_void_p,
    "cudaStream_t": ctypes.c_void_p,
}


def as_ctype(declared):
    if declared in SCALARS:
        return SCALARS[declared]
    if not declared.endswith("*"):
        return getattr(abi, declared)
    struct = getattr(abi, declared.removeprefix("const ").removesuffix("*"), None)
    return ctypes.POINTER(struct) if struct else ctypes.c_void_p


def test_every_exported_function_has_its_signature():
    signatures = {}
    for result, name, parameters in EXPORTS:
        types = [each.strip().rpartition(" ")[0] for each in parameters.split(",") if each]
        signatures[name] = tuple(map(as_ctype, [result, *types]))
    assert signatures == abi.SIGNATURES


def test_an_argument_of_another_type_never_reaches_a_kernel():
    with pytest.raises(ctypes.ArgumentError, match="argument 1"):
        native.cpu_library().minbert_bias_activation_forward(*[abi.Array()] * 5)


def test_a_library_of_another_version_is_not_called(monkeypatch):
    monkeypatch.setattr(abi, "VERSION", abi.VERSION + 1)
    for cached in (native._choose_isa, native._load_cpu):
        cached.cache_clear()
    with pytest.warns(FallbackWarning, match="built from other sources; run `make install`"):
        assert backend.choose(torch.device("cpu"), torch.float32).name == "reference"
