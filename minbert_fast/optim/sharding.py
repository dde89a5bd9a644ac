"""Refuses `max_grad_norm` where the optimizer holds only one rank's share of the gradients."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

_FAULT = "max_grad_norm would clip each shard by its own norm"


def refuse_sharding_caller(optimizer: torch.optim.Optimizer) -> None:
    """Such as ZeroRedundancyOptimizer. Its share is whole parameters, which show nothing of it."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        caller = frame.f_locals.get("self")
        is_wrapper = isinstance(caller, torch.optim.Optimizer) and caller is not optimizer
        if is_wrapper and getattr(caller, "world_size", 1) > 1:
            raise ValueError(
                f"{_FAULT} under {type(caller).__name__}; leave it out, and call "
                "torch.nn.utils.clip_grad_norm_ before each step"
            )


def refuse_shards(params: Sequence[Tensor], registered: set[Tensor]) -> None:
    if not registered.issuperset(params):
        raise RuntimeError(
            f"{_FAULT}, because a wrapper such as ZeRO has replaced the parameters; use "
            "DeepSpeed's gradient_clipping instead"
        )
    is_flattened = any(getattr(param, "_fsdp_flattened", False) for param in params)
    if is_flattened and torch.distributed.get_world_size() > 1:
        raise RuntimeError(f"{_FAULT} under FSDP; call the model's clip_grad_norm_ instead")
