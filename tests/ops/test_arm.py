"""The Arm build, cross-compiled and run under qemu."""

import shutil
import subprocess

import pytest
import torch

from minbert_fast.ops import abi, int8
from tests.models import ROOT
from tests.ops.units import COMMON_FLAGS, EMULATED, SUPPORT

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)), reason=f"needs {COMPILER} and {QEMU}"
    ),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "one_product"
    sources = [EMULATED / "one_product.cpp", ROOT / "csrc/cpu/features.cpp", *SUPPORT]
    flags = [*COMMON_FLAGS, "-DMINBERT_INT8", "-march=armv8.2-a+dotprod", "-static"]
    subprocess.run([COMPILER, *flags, *sources, "-o", path], check=True)
    return path


@pytest.mark.parametrize(("processor", "has_dot"), [("neoverse-n1", True), ("cortex-a72", False)])
def test_it_finds_the_dot_product_instruction(program, processor, has_dot):
    features = int(subprocess.check_output([QEMU, "-cpu", processor, program]))
    assert features == has_dot << abi.FEATURES.index("arm_dot")


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (19, 101, 992), (50, 25, 2100)])
def test_the_product_is_the_reference(program, shape, turned):
    (m, n, depth), spared = shape, not any(turned)
    left, right = torch.randn(m, depth), torch.randn(n, depth)
    left[m // 2], left[0, 0], right[-1, -1] = 0, 1e20, torch.nan if n > 1 else 1
    pairs = zip((left, right), turned, strict=True)
    given = b"".join((x.T if turn else x).numpy().tobytes() for x, turn in pairs)
    arguments = [str(int(each)) for each in (*shape, *turned, spared)]
    output = subprocess.check_output(
        [QEMU, "-cpu", "neoverse-n1", program, *arguments], input=given
    )
    actual = torch.frombuffer(bytearray(output), dtype=torch.float32).view(m, n)
    expected = int8.product(left, right, spared)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_other_kernels_compile():
    sources = sorted((ROOT / "csrc/cpu").glob("*.cpp"))
    flags = [*COMMON_FLAGS, "-DMINBERT_INT8", "-march=armv8.2-a+dotprod", "-fsyntax-only"]
    assert (
        subprocess.run([COMPILER, *flags, *sources, ROOT / "csrc/frozen/layer.cpp"]).returncode == 0
    )
