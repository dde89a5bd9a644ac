"""Inputs past a 16-bit grid axis and a 32-bit offset are right in their last rows too."""

import pytest
import torch

from minbert_fast import ops
from tests.ops import test_activation, test_attention, test_layer_norm
from tests.ops.oracle import assert_matches

pytestmark = pytest.mark.slow


@pytest.fixture
def target(target, monkeypatch):
    """The interpreter would take many minutes over a whole grid, so it runs the end of one."""
    if target.interpreted:
        run_last_programs(monkeypatch, 48)  # Attention's backward pass, for two sequences.
    return target


def run_last_programs(monkeypatch, count):
    from triton.runtime import interpreter

    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    set_index = builder.set_grid_idx

    def run_end(self, *args, **kwargs):
        (programs,) = self.grid
        self.grid, skipped = (count,), programs - count
        set_dim = type(builder).set_grid_dim
        monkeypatch.setattr(builder, "set_grid_dim", lambda *_: set_dim(builder, programs, 1, 1))
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_index(x + skipped, y, z))
        return run(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_end)


def check_end(kernel, formula, head, tail):
    """Runs the kernel on `head` then `tail`, and compares the tail's results with the formula's."""
    assert_matches(lambda x: kernel(torch.cat([head, x]))[len(head) :], formula, [tail])


def test_70000_rows(target):
    head, tail, weight, bias = (target.randn(*s) for s in ([69_990, 16], [10, 16], [16], [16]))
    for kernel, formula, vectors in [
        (ops.layer_norm, test_layer_norm.formula, (weight, bias)),
        (ops.bias_gelu, test_activation.formula, (bias,)),
    ]:
        check_end(
            lambda x, kernel=kernel, vectors=vectors: kernel(x, *vectors),
            lambda x, formula=formula, vectors=vectors: formula(x, *(v.to(x) for v in vectors)),
            head,
            tail,
        )


def test_6000_sequences_with_12_heads(target):
    packing = ops.Packing([2] * 6000, target.device)
    check_end(
        lambda qkv: ops.attention(qkv, packing),
        lambda qkv: test_attention.formula(qkv, [2, 2], 0.0),
        target.randn(11_996, 3, 12, 8),
        target.randn(4, 3, 12, 8),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_triton_offsets_past_32_bits(device, monkeypatch):
    from tests.backends import FP16, Target

    target = Target("triton", FP16, device).force(monkeypatch)
    if target.interpreted:
        run_last_programs(monkeypatch, 2)
    # Memory that nothing touches costs the host nothing.
    elements = torch.empty(2**31 + 2**20, dtype=FP16, device=device)
    elements[-4096:] = target.randn(4096)
    vector, x = target.randn(128), elements.view(-1, 128)
    qkv = elements[len(elements) % 384 :].view(-1, 3, 1, 128)
    filler = len(qkv) - 2
    packing = ops.Packing([32] * (filler // 32) + [filler % 32, 2], device)
    for kernel, whole, end in [
        (lambda x: ops.layer_norm(x, vector, vector), x, x[-2:].clone()),
        (lambda x: ops.bias_gelu(x, vector), x, x[-2:].clone()),
    ]:
        last = kernel(whole)[-2:].clone()
        assert torch.equal(last, kernel(end.repeat(8, 1))[-2:])
    last = ops.attention(qkv, packing)[-2:]
    assert torch.equal(
        last, ops.attention(qkv[-2:].repeat(2, 1, 1, 1), ops.Packing([2, 2], device))[2:]
    )
