"""Which unit each kind of processor gets."""

import pytest
import torch

from minbert_fast.errors import FallbackWarning
from minbert_fast.ops import native
from minbert_fast.ops.cpu import units

SKYLAKE = {"avx2", "avx512"}
ICE_LAKE = SKYLAKE | {"avx512_vnni"}
ZEN_4 = ICE_LAKE | {"amd", "avx512_bf16"}
AMX_XEON = ICE_LAKE | {"avx_vnni", "avx512_bf16", "amx"}


@pytest.fixture
def choices(monkeypatch):
    def choices(features, isa=None, refused=()):
        def load(precision, unit):
            if unit in refused:
                raise native.Unavailable("it is refused")

        monkeypatch.setattr(native, "features", lambda: features)
        monkeypatch.setattr(native, "product_library", load)
        choose, isa = units._choose.__wrapped__, isa or native.runnable_isas()[0]
        found = (choose(dtype, isa) for dtype in (torch.float32, torch.bfloat16, torch.int8))
        return [unit and f"{unit.precision} {unit.name}" for unit in found]

    return choices


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"amd", "avx2"}, ["fp32 avx2", "fp32 avx2", "int8 avx2"]),
        (ZEN_4, ["fp32 avx512", "bf16 avx512", "int8 avx512_vnni"]),
        ({"avx2", "avx_vnni"}, [None, "fp32 avx2", "int8 avx_vnni"]),
        (SKYLAKE, [None, "fp32 avx512", "int8 avx512"]),
        (ICE_LAKE, [None, "fp32 avx512", "int8 avx512_vnni"]),
        (AMX_XEON, [None, "bf16 amx", "int8 amx"]),
        ({"arm_dot"}, [None, None, "int8 arm_dot"]),
        (set(), [None, None, None]),
    ],
)
def test_each_processor_gets_its_fastest(choices, features, expected):
    assert choices(features) == expected


def test_a_forced_instruction_set_limits_the_units(choices):
    assert choices(AMX_XEON, "avx2") == [None, None, "int8 avx_vnni"]
    assert choices(ZEN_4, "portable") == [None, None, None]


def test_a_system_that_refuses_amx_gets_the_next_unit_and_a_warning(choices):
    with pytest.warns(FallbackWarning, match="on amx, because it is refused"):
        assert choices(AMX_XEON, refused=["amx"]) == [None, "bf16 avx512", "int8 avx512_vnni"]


def test_the_features_are_those_that_torch_finds():
    found = native.features()
    assert ("avx512_bf16" in found) == torch.cpu._is_avx512_bf16_supported()
    assert ("avx512_vnni" in found) == torch.cpu._is_vnni_supported()
    assert ("avx2" in found) == torch.cpu._is_avx2_supported()
