"""AdamW's case: clip fp32 gradients, update fp32 weights, and write their bf16 copy."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from minbert_fast.bench.case import Case, Setup, Work
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.training.engines.deepspeed.internals import import_deepspeed

# The gradient is read twice, the weight and two moments are read and written, the copy is written.
_BYTES_PER_WEIGHT = 2 * 4 + 3 * 8 + 2


def cases(setup: Setup) -> Iterator[Case]:
    with torch.device("meta"):
        shapes = [each.shape for each in transformers.BertModel(setup.model_config()).parameters()]
    peers = {"torch fused AdamW": _torch, "DeepSpeed Adam": _deepspeed, "Apex": _apex}
    yield Case(
        "AdamW, with clipping and the bf16 copy",
        None,
        partial(_ours, setup, shapes),
        {name: partial(_in_three_passes, setup, shapes, find) for name, find in peers.items()},
        traffic=_BYTES_PER_WEIGHT * sum(shape.numel() for shape in shapes),
    )


def _parameters(setup: Setup, shapes: list[torch.Size], dtype: torch.dtype) -> list[Tensor]:
    params = [torch.randn(s, dtype=dtype, device=setup.device, requires_grad=True) for s in shapes]
    for param in params:
        param.grad_dtype = torch.float32
        param.grad = torch.randn_like(param, dtype=torch.float32)
    return params


def _ours(setup: Setup, shapes: list[torch.Size]) -> Work:
    return FusedAdamW(_parameters(setup, shapes, torch.bfloat16), max_grad_norm=1.0).step


def _in_three_passes(setup: Setup, shapes: list[torch.Size], find: Callable[[Setup], Any]) -> Work:
    optimizer = find(setup)(params := _parameters(setup, shapes, torch.float32), weight_decay=0.01)
    copies = [param.detach().bfloat16() for param in params]

    @torch.no_grad()
    def step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(copies, params)

    return step


def _torch(setup: Setup) -> Any:
    return partial(torch.optim.AdamW, fused=True)


def _deepspeed(setup: Setup) -> Any:
    setup.require_time_to_compile()
    adam = import_deepspeed(setup.device.type).ops.adam
    return adam.FusedAdam if setup.device.type == "cuda" else adam.DeepSpeedCPUAdam


def _apex(setup: Setup) -> Any:
    setup.require_gpu()
    return import_module("apex.optimizers").FusedAdam
