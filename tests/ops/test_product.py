"""Our own matrix products, in each form, whether or not this processor would choose them."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from minbert_fast.ops import _linear, abi, native, torch_internals
from minbert_fast.ops._linear import linear
from minbert_fast.ops.cpu import product
from tests.backends import BF16, FP32
from tests.models import ROOT


def emulated_library(folder):
    sources = [ROOT / "csrc" / "cpu" / name for name in ("product.cpp", "runtime.cpp")]
    headers = [f"-I{Path(__file__).parent / 'emulated'}", f"-I{ROOT / 'csrc'}"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-D__AVX512F__", "-D__AVX512BF16__"]
    subprocess.run(["c++", *flags, *headers, *sources, "-o", folder / "emulated.so"], check=True)
    library = abi.declare(ctypes.CDLL(folder / "emulated.so"))
    library.minbert_share_threads(torch_internals.parallel_for())
    return library


@pytest.fixture(
    scope="module",
    params=[("avx512", BF16), ("emulated avx512", BF16), ("avx2", BF16), ("avx2", FP32)],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def precision(request, tmp_path_factory):
    isa, dtype = request.param
    has_bf16 = torch_internals.has_avx512_bf16()
    if "avx2" not in native.runnable_isas() or (isa == "avx512" and not has_bf16):
        pytest.skip(f"this processor cannot run the {isa} products")
    is_emulated = isa.startswith("emulated")
    library = emulated_library(tmp_path_factory.mktemp("cc")) if is_emulated else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(product, "cpu_library", lambda: library or native._load_cpu(isa))
        patch.setattr(_linear, "has_own_products", lambda _: True)
        yield dtype


def our_product(x, weights, precision, biases=()):
    with torch.autocast("cpu", BF16, enabled=precision == BF16):
        return linear(x, weights, biases)


def integers(*shape, dtype=FP32):
    """Their products and sums are exact, so any misplaced element shows."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_()


@given(*[st.integers(1, 110)] * 3, st.integers(1, 3), *[st.sampled_from([FP32, BF16])] * 2)
@example(2100, 33, 100, 3, FP32, FP32)  # Several blocks of rows; in the gradient, several slabs.
@example(9, 2081, 1100, 1, BF16, BF16)
def test_every_shape_is_exact(precision, tokens, width, outputs, parts, x_dtype, weight_dtype):
    torch.manual_seed(0)
    if precision == FP32:
        x_dtype = weight_dtype = FP32
    x = integers(tokens, width, dtype=x_dtype)
    weights = [integers(outputs, width, dtype=weight_dtype) for _ in range(parts)]
    biases = [integers(outputs, dtype=weight_dtype) for _ in range(parts)]
    grad = integers(tokens, parts * outputs, dtype=precision).detach()
    out = our_product(x, weights, precision, biases)
    exact = x.double() @ torch.cat(weights).double().T + torch.cat(biases)
    assert "minbert_linear" in out.grad_fn.name()
    assert torch.equal(out, exact.to(precision))
    actual = torch.autograd.grad(out, [x, *weights], grad)
    expected = torch.autograd.grad(exact, [x, *weights], grad.double())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_operands_round_as_autocast_rounds_them(precision):
    weight = torch.randn(50, 64)
    # Three times, so that rounding the result alone would not do.
    out = our_product(3 * torch.eye(64), [weight], precision)
    assert torch.equal(out, 3 * weight.T.to(precision))


def test_long_sums_are_as_accurate_as_torchs(precision):
    x, weight = torch.randn(2, 64, 3072).to(precision)
    exact = x.double() @ weight.double().T
    ours, torchs = our_product(x, [weight], precision), x @ weight.T
    assert (ours - exact).norm() < 2 * (torchs - exact).norm()


def test_results_do_not_depend_on_the_number_of_threads(precision):
    x, weight = torch.randn(300, 1500).to(precision), torch.randn(100, 1500).to(precision)
    threads = torch.get_num_threads()
    try:
        outcomes = [torch.set_num_threads(count) or linear(x, [weight]) for count in (1, 5)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*outcomes)


def test_the_ops_are_registered_correctly(precision):
    x, weights = integers(6, 8), [integers(4, 8) for _ in range(3)]
    grad = torch.randn(6, 12).to(precision)
    for op, arguments in [
        (_linear._forward, (x, precision, integers(12), *weights)),
        (_linear._input_gradient, (grad, [weight.detach() for weight in weights], FP32)),
        (_linear._weight_gradient, (grad, x.detach(), FP32)),
    ]:
        assert set(torch.library.opcheck(op.registered, arguments).values()) == {"SUCCESS"}
