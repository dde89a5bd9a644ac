"""Each active kernel against its PyTorch reference, on this device."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from minbert_fast.bench.case import Setup
from minbert_fast.bench.forms import Kernel, active_kernels
from minbert_fast.errors import InputError, first_line
from minbert_fast.ops import backend, int8
from minbert_fast.ops.cpu import units
from minbert_fast.ops.cpu.product import Operand, multiply, spares_outliers
from minbert_fast.ops.native import Unavailable, active_isa
from minbert_fast.optim.adamw import FusedAdamW

_LENGTHS = [1, 7, 33, 64, 130]  # Below, at and above the kernels' block sizes.
# Of a result's norm. In bf16 both sides round, each by up to 2^-9.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Verdict:
    line: str
    passed: bool


def check() -> Iterator[Verdict]:
    native = Setup.on_this_machine("quick")
    if backend.forced_name() == backend.TRITON and backend.triton_is_interpreted():
        native = replace(native, size="tiny", dtype=torch.float32)
    for dtype in dict.fromkeys([torch.float32, native.dtype]):
        setup = replace(native, dtype=dtype)
        choice = backend.choose(setup.device, dtype)
        for name, describe in active_kernels(setup).items():
            kernel = describe(setup, _LENGTHS, 0.1)
            yield _compare(name, dtype, choice, partial(_both_passes, kernel, setup))
        choice = backend.choose_optimizer(setup.device, dtype)
        yield _compare("AdamW", dtype, choice, partial(_adamw_updates, setup))
    if native.own_unit(is_int8=True):
        yield from map(_int8_verdict, units.runnable(torch.int8, active_isa()))


def _int8_verdict(unit: units.Unit) -> Verdict:
    """All three products of a layer, which must give the reference's bits."""
    subject, rng = f"{'linear':26} {'int8':9} cpu ({unit.name})", torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, 1100, generator=rng) for rows in (sum(_LENGTHS), 150))
    wrong = 0
    for turned in ((False, False), (False, True), (True, True)):
        pairs = zip((a, b), turned, strict=True)
        left, right = (Operand([x.T.contiguous() if turn else x], turn) for x, turn in pairs)
        expected = int8.product(a, b, spares_outliers(left, right), unit.is_narrow)
        try:
            multiply(unit, torch.int8, left, right, actual := torch.empty_like(expected))
        except Unavailable as reason:
            return Verdict(f"skipped  {subject}  {reason}", True)
        wrong += int((actual != expected).sum())
    return Verdict(f"{'FAILED' if wrong else 'ok':8} {subject}  {wrong} elements differ", not wrong)


def _compare(
    name: str, dtype: torch.dtype, choice: backend.Choice, compute: Callable[[], list[Tensor]]
) -> Verdict:
    subject = f"{name:26} {str(dtype).removeprefix('torch.'):9}"
    if choice.name == backend.REFERENCE:
        return Verdict(f"skipped  {subject} the reference is running: {choice.detail}", True)
    subject += f" {choice.name} ({choice.detail})"
    with patch.dict(os.environ, MINBERT_BACKEND=backend.REFERENCE):
        expected = compute()
    try:
        actual = compute()
    except InputError:
        raise
    except Exception as fault:
        return Verdict(f"FAILED   {subject}  {first_line(fault)}", False)
    pairs = ((a.double(), b.double()) for a, b in zip(actual, expected, strict=True))
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
    passed = error <= _TOLERANCES[dtype]
    details = f"error {error:.1e}, allowed {_TOLERANCES[dtype]:.0e}"
    return Verdict(f"{'ok' if passed else 'FAILED':8} {subject}  {details}", passed)


def _both_passes(kernel: Kernel, setup: Setup) -> list[Tensor]:
    inputs = [x.requires_grad_() for x in kernel.draw_inputs(setup.device)]
    torch.manual_seed(0)  # Every back end draws the same dropout mask.
    out = kernel.ours.function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, torch.randn(out.shape).to(out))]


def _adamw_updates(setup: Setup) -> list[Tensor]:
    torch.manual_seed(0)
    params = [torch.randn(size).to(setup.device, setup.dtype) for size in (1, 300, 70_000)]
    before = torch.cat(params)
    # Adam would hide a wrong clip, were eps small.
    optimizer = FusedAdamW(params, lr=1.0, eps=1e-2, weight_decay=0.1, max_grad_norm=1.0)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return [torch.cat(params) - before]
