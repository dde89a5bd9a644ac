"""Each active kernel against its PyTorch reference, and whole steps against stock's."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from minbert_fast.bench import engine
from minbert_fast.bench.case import Setup
from minbert_fast.bench.forms import Kernel, active_kernels, attention
from minbert_fast.bench.lengths import Workload
from minbert_fast.errors import InputError, first_line
from minbert_fast.ops import backend, int8
from minbert_fast.ops.cpu import units
from minbert_fast.ops.cpu.product import Operand, multiply, spares_outliers
from minbert_fast.ops.native import Unavailable, active_isa
from minbert_fast.optim.adamw import FusedAdamW

_LENGTHS = [1, 7, 33, 64, 130]  # Below, at and above the kernels' block sizes.
# Of a result's norm. In bf16 both sides round, each by up to 2^-9.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
# Of the distance that the weights move. A few dozen roundings lie behind each gradient.
_STEP_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.02}


@dataclass(frozen=True)
class Verdict:
    line: str
    passed: bool


def check() -> Iterator[Verdict]:
    native = Setup.on_this_machine("quick")
    if backend.forced_name() == backend.TRITON and backend.triton_is_interpreted():
        native = replace(native, size="tiny", dtype=torch.float32)
    on_gpu = native.device.type == "cuda"
    for dtype in dict.fromkeys([torch.float32, native.dtype, *([torch.float16] if on_gpu else [])]):
        setup = replace(native, dtype=dtype)
        choice = backend.choose(setup.device, dtype)
        cases = [(name, describe, _LENGTHS) for name, describe in active_kernels(setup).items()]
        if on_gpu:  # They take a larger tile there.
            cases.append(("attention on long texts", attention, [1, 130, 257]))
        for name, describe, lengths in cases:
            has_our_masks = not name.startswith("attention") or backend.has_attention_kernel(
                choice.name, setup.device
            )
            kernel = describe(setup, lengths, 0.1 if has_our_masks else 0.0)
            yield _compare(name, dtype, choice, partial(_both_passes, kernel, setup))
        choice = backend.choose_optimizer(setup.device, dtype)
        yield _compare("AdamW", dtype, choice, partial(_adamw_updates, setup))
        if choice.name == backend.CUDA and backend.choose(setup.device, dtype).has_kernels:
            with patch.dict(os.environ, MINBERT_BACKEND=backend.TRITON):
                choice = backend.choose_optimizer(setup.device, dtype)
                twin = _compare("AdamW", dtype, choice, partial(_adamw_updates, setup))
            yield twin
    if native.own_unit(is_int8=True):
        yield from map(_int8_verdict, units.runnable(torch.int8, active_isa()))


def check_steps(size: str = "quick") -> Iterator[Verdict]:
    """The plain engine's updates against those of transformers with torch's AdamW."""
    setup = Setup.on_this_machine(size)
    config = setup.model_config(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    lengths = Workload("SST", 4 if size == "tiny" else 32).batches(3)
    stock = engine.StockSteps(config, lengths, setup.device)
    start = _weights(stock.model)
    stock()
    expected = _weights(stock.model) - start
    on_gpu, half = setup.device.type == "cuda", ["bf16"] if setup.dtype == torch.bfloat16 else []

    def error(precision: str, replays: bool) -> float:
        ours = engine.Steps(config, lengths, setup.device, engine.plain(precision), replays)
        ours()
        return float((_weights(ours.model) - start - expected).norm() / expected.norm())

    for replays in (False, True) if on_gpu else (False,):
        for precision in ("fp32", *half, *(["fp16"] if on_gpu else [])):
            subject = f"{'replayed steps' if replays else 'steps':26} {precision:9}"
            yield _verdict(subject, partial(error, precision, replays), _STEP_TOLERANCES[precision])


def report(verdicts: Iterator[Verdict]) -> bool:
    """Prints each as it comes. True if one failed."""
    has_failed = False
    for verdict in verdicts:
        print(verdict.line, flush=True)
        has_failed |= not verdict.passed
    return has_failed


def _weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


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
    if not choice.has_kernels:
        return Verdict(f"skipped  {subject} no kernel of ours is running: {choice.detail}", True)
    subject += f" {choice.name} ({choice.detail})"

    def error() -> float:
        with patch.dict(os.environ, MINBERT_BACKEND=backend.REFERENCE):
            expected = compute()
        pairs = ((a.double(), b.double()) for a, b in zip(compute(), expected, strict=True))
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())

    return _verdict(subject, error, _TOLERANCES[dtype])


def _verdict(subject: str, find_error: Callable[[], float], allowed: float) -> Verdict:
    try:
        error = find_error()
    except InputError:
        raise
    except Exception as fault:
        return Verdict(f"FAILED   {subject}  {first_line(fault)}", False)
    details = f"error {error:.1e}, allowed {allowed:.0e}"
    return Verdict(
        f"{'ok' if error <= allowed else 'FAILED':8} {subject}  {details}", error <= allowed
    )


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
