"""The kernels' cases: each on real and on fixed lengths, with and without its backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import nn

from minbert_fast.bench.case import Case, Setup, Work
from minbert_fast.bench.forms import Form, Kernel, active_kernels
from minbert_fast.bench.lengths import CFIMDB, SST, Workload
from minbert_fast.ops.norm_module import FusedLayerNorm

_WORKLOADS = (
    *(SST, Workload("Quora", 32), CFIMDB),
    *(Workload(32, 32), Workload(128, 16), Workload(512, 8)),
)


def cases(setup: Setup) -> Iterator[Case]:
    rate = setup.model_config().hidden_dropout_prob
    for name, describe in active_kernels(setup).items():
        for workload in _WORKLOADS:
            kernel = describe(setup, workload.batches(1)[0].tolist(), rate)
            for backward in (True, False):
                contender = partial(_work, setup, kernel, backward)
                case = Case(
                    f"{name}, forward + backward" if backward else f"{name}, forward",
                    workload,
                    partial(contender, kernel.ours),
                    {peer: partial(contender, form) for peer, form in kernel.peers.items()},
                    flops=kernel.flops * (3 if backward else 1),
                    traffic=_traffic(kernel, backward),
                )
                yield case
                if backward and setup.device.type == "cuda":
                    yield replace(case, subject=f"{name}, both passes replayed", is_replayed=True)
    for workload in (SST, CFIMDB):
        shape = int(workload.batches(1).sum()), setup.model_config().hidden_size
        ours, torchs = (partial(_module, setup, x, shape) for x in (FusedLayerNorm, nn.LayerNorm))
        yield Case("FusedLayerNorm, forward + backward", workload, ours, {"torch eager": torchs})


def _module(setup: Setup, kind: type[nn.LayerNorm], shape: tuple[int, int]) -> Work:
    norm = kind(shape[1]).to(setup.device, setup.dtype)
    x, grad = (torch.randn(shape).to(setup.device, setup.dtype) for _ in range(2))
    inputs = [x.requires_grad_(), *norm.parameters()]
    return lambda: torch.autograd.grad(norm(x), inputs, grad)


def _traffic(kernel: Kernel, backward: bool) -> int:
    """A backward pass reads the inputs again and the output's gradient, and writes theirs."""
    inputs = sum(prod(shape) * dtype.itemsize for shape, dtype in kernel.inputs)
    forward = inputs - kernel.unread_bytes + kernel.output_bytes
    return 2 * forward + inputs if backward else forward


def _work(setup: Setup, kernel: Kernel, backward: bool, form: Form) -> Work:
    function = form.function
    if form.needs_gpu:
        setup.require_gpu()
    if form.compiled:
        setup.require_time_to_compile()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    inputs = [form.prepare(x).requires_grad_(backward) for x in kernel.draw_inputs(setup.device)]
    if not backward:
        return partial(function, *inputs)
    grads: list[torch.Tensor] = []

    def both_passes() -> None:
        out = function(*inputs)
        if not grads:
            grads.append(torch.randn_like(out))
        torch.autograd.grad(out, inputs, grads)

    return both_passes
