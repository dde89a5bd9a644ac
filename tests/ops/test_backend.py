import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import minbert_fast
from minbert_fast import ops
from minbert_fast.errors import FallbackWarning, InputError
from minbert_fast.ops import (
    _activation,
    _attention,
    _embedding,
    _layer_norm,
    _rotary,
    backend,
    native,
)

CPU = torch.device("cpu")


def test_a_cpu_gets_its_widest_instruction_set():
    assert backend.choose(CPU, torch.float32) == ("cpu", native.runnable_isas()[0])


def test_a_forced_instruction_set_is_the_library_that_runs(monkeypatch):
    for isa in native.runnable_isas():
        monkeypatch.setenv("MINBERT_CPU_ISA", isa)
        assert native.cpu_library()._name.endswith(f"cpu_{isa}.so")


def test_a_fallback_warns_once_with_its_reason():
    x = torch.ones(2, 4, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="not torch.float64") as caught:
        ops.bias_gelu(x, x[0])
        ops.bias_gelu(x, x[0])
    assert len(caught) == 1


def test_without_the_native_library_the_reference_runs(monkeypatch):
    for cached in (native._choose_isa, native._load_cpu):
        cached.cache_clear()
    monkeypatch.setattr(minbert_fast, "__path__", [])
    monkeypatch.setattr(sys, "path", [])
    with pytest.warns(FallbackWarning, match="not built"):
        assert backend.choose(CPU, torch.float32).name == "reference"


def test_a_checkout_takes_the_libraries_of_the_installed_package(monkeypatch, tmp_path):
    """As for `deepspeed train.py` after `pip install .`."""
    built = Path(native.cpu_library()._name).parent
    checkout, installed = (tmp_path / name / "minbert_fast" for name in ("checkout", "installed"))
    for package in (checkout, installed):
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
    (installed / "lib").symlink_to(built)
    monkeypatch.setattr(minbert_fast, "__path__", [str(checkout)])
    monkeypatch.setattr(sys, "path", [str(checkout.parent), str(installed.parent)])
    assert native._load("cpu_portable", "")._name == str(installed / "lib" / "cpu_portable.so")


@pytest.mark.parametrize(
    ("environment", "dtype", "message"),
    [
        ({"MINBERT_BACKEND": "fast"}, torch.float32, "expected cpu, triton, torch or reference"),
        ({"MINBERT_BACKEND": "cpu"}, torch.float16, "not torch.float16"),
        ({"MINBERT_BACKEND": "triton", "TRITON_INTERPRET": "0"}, torch.float32, "needs a GPU"),
        ({"MINBERT_BACKEND": "triton", "TRITON_INTERPRET": "1"}, torch.bfloat16, "interpreter"),
        ({"MINBERT_CPU_ISA": "sve"}, torch.float32, "this processor runs"),
    ],
)
def test_a_forced_back_end_that_cannot_run_is_an_error(monkeypatch, environment, dtype, message):
    import triton  # noqa: F401  Its first import must see the suite's own TRITON_INTERPRET.

    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        ops.bias_gelu(torch.ones(4, dtype=dtype), torch.ones(4, dtype=dtype))


def block(x, vector, packing):
    ids = [torch.arange(len(x)) % 3] * 3
    x = ops.embedding_layer_norm(ids, [x, x, x], vector, vector, dropout=0.1)
    context = ops.attention(x.repeat(1, 3).view(len(x), 3, 2, -1), packing, dropout=0.1).flatten(1)
    x = ops.add_layer_norm(context, vector, x, vector, vector, dropout=0.1)
    return ops.layer_norm(ops.bias_gelu(x, vector), vector, vector)


def run_block(function, rows):
    torch.manual_seed(0)
    x, vector = torch.randn(rows, 64, requires_grad=True), torch.randn(64, requires_grad=True)
    out = function(x, vector, ops.Packing([rows // 3, rows - rows // 3]))
    return out, *torch.autograd.grad(out.square().sum(), [x, vector])


def test_results_do_not_depend_on_the_number_of_threads():
    threads = torch.get_num_threads()
    try:
        outcomes = [torch.set_num_threads(count) or run_block(block, 1200) for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_the_ops_trace_as_one_graph():
    traced = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_block(traced, 9), run_block(block, 9))


def test_a_dispatch_mode_sees_the_registered_op():
    x, other = torch.randn(2, 3, 4)
    traced = make_fx(ops.bias_gelu)(x, x[0])
    assert "minbert.bias_activation" in traced.code
    assert torch.equal(traced(other, other[0]), ops.bias_gelu(other, other[0]))


def test_a_tangent_takes_the_reference():
    (x, tangent), bias = torch.randn(2, 3, 4), torch.randn(4)
    expected = torch.func.jvp(lambda x: torch.nn.functional.gelu(x + bias), (x,), (tangent,))
    with pytest.warns(FallbackWarning, match="torch.func transform"):
        found = torch.func.jvp(lambda x: ops.bias_gelu(x, bias), (x,), (tangent,))
    torch.testing.assert_close(found, expected)


def test_the_ops_are_registered_correctly():
    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    seed, ids = torch.tensor(5), torch.randint(4, (3, 6))
    norm, options = (leaf(8), leaf(8)), (seed, 1e-5, 0.1, "cpu")
    x, vector, offsets = torch.randn(6, 8), torch.randn(8), torch.tensor([0, 2, 6])
    qkv = torch.randn(6, 3, 2, 8)
    out, stats = _attention._forward(qkv, offsets, 4, 0.1, seed, "cpu", None, None)
    bias, angles = torch.randn(2, 7), torch.randn(6, 4)
    for op, arguments in [
        (_attention._backward, (out, qkv, None, out, stats, offsets, seed, 4, 0.1, "cpu", None)),
        (_attention._backward, (out, qkv, bias, out, stats, offsets, seed, 4, 0.1, "cpu", 1)),
        (_activation._backward, (x, x, vector, "gelu", "cpu")),
        (_activation._gate_backward, (angles, x, seed, "relu", 0.1, "cpu")),
        (_layer_norm._backward, (x, x, vector, x, vector, *options)),
        (_embedding._backward, (x, [x] * 3, vector, ids, *options)),
        (_embedding._table_gradient, (x, ids[0], x, 0)),
        (_attention._forward, (leaf(6, 3, 2, 8), offsets, 4, 0.1, seed, "cpu", None, None)),
        (_attention._forward, (leaf(6, 3, 2, 8), offsets, 4, 0.1, seed, "cpu", 1, leaf(2, 7))),
        (_rotary._turn, (leaf(6, 3, 2, 8), angles, angles, 1.0, "cpu")),
        (_activation._forward, (leaf(6, 8), leaf(8), "gelu", "cpu")),
        (_activation._gate_forward, (leaf(6, 8), seed, "gelu", 0.1, "cpu")),
        (_layer_norm._forward, (leaf(6, 8), leaf(8), leaf(6, 8), *norm, *options)),
        (_embedding._forward, (*(leaf(4, 8) for _ in ids), *norm, ids, *options, [0, -1, -1])),
    ]:
        assert set(torch.library.opcheck(op.registered, arguments).values()) == {"SUCCESS"}
