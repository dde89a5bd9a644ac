"""AdamW as both engines run it: its groups, which of them a step moves, and how far."""

import math
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.model.multitask import MultitaskModel, module_of
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.training.engines.engine import Setup, Terms


def optimizer_class(name: str) -> Any:
    if name == "fused":
        return FusedAdamW
    if name == "torch":
        return lambda *args, **options: torch.optim.AdamW(*args, **options, fused=True)
    try:
        return import_module("apex.optimizers").FusedAdam
    except ImportError as error:
        raise InputError(
            f"minbert.optimizer is apex, but NVIDIA Apex does not import ({error}); "
            "it is built from source, and the PyPI package of that name is something else"
        ) from None


def start_optimizer(
    model: MultitaskModel, terms: Terms, setup: Setup
) -> tuple[dict[str, Tensor], torch.optim.Optimizer]:
    """Freezes what the stage does not train. Returns the other parameters, and their optimizer."""
    model.requires_grad_(False)
    depths, trainable = model.encoder.depths(), {}
    members: dict[tuple[str, float, bool], list[Tensor]] = defaultdict(list)
    for name in terms.trainable:
        param = model.get_parameter(name)
        lr_scale = terms.layer_lr_decay ** depths.get(param, 0)
        members[module_of(name), lr_scale, param.dim() > 1].append(param)
        trainable[name] = param.requires_grad_()
    groups = [
        {
            "params": params,
            "module": module,
            "lr_scale": lr_scale,
            "weight_decay": terms.weight_decay if decays else 0.0,
        }
        for (module, lr_scale, decays), params in members.items()
    ]
    options = {"lr": terms.lr, "betas": terms.betas, "eps": terms.eps}
    return trainable, setup.optimizer_class(groups, **options)


def _own_rate(group: dict[str, Any]) -> float:
    """A group's "lr" is the heads' rate, as DeepSpeed's schedulers give every group the same."""
    return group["lr"] * group.get("lr_scale", 1.0)  # A checkpoint of format 1 has none.


def at_own_rate(group: dict[str, Any]) -> dict[str, Any]:
    """For a step that does not pass through a `Gate`."""
    return group | {"lr": _own_rate(group)}


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def together(losses: list[Tensor], grads: list[Tensor]) -> Tensor:
    """The losses' sum and the gradients' sum of squares, in one tensor, which is read at once."""
    loss = sum(losses[1:], losses[0]).double()
    return torch.stack([loss, kernels.sum_of_squares(grads).to(loss.device, non_blocking=True)])


def grad_scale(norm: Tensor, loss_scale: Tensor | float, setup: Setup) -> Tensor:
    """What undoes the loss scale, and clips gradients whose true norm is `norm`."""
    return kernels.clip_scale(norm, setup.max_grad_norm or math.inf) / loss_scale


class Gate:
    """Decides, as the optimizer is called, which groups move, at what rates, and how
    gradients are scaled.

    ZeRO gives an idle head a zero gradient, so momentum and decay would go on moving it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.open_modules: set[str] = set()
        self.grad_scale = 1.0
        self._groups: list[dict[str, Any]] = []
        self._rates: list[float] = []
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._groups = optimizer.param_groups
        self._rates = [group["lr"] for group in self._groups]
        for group in self._groups:
            group["lr"] = _own_rate(group)
        optimizer.param_groups = [
            group
            for group in self._groups
            if group["params"] and group["module"] in self.open_modules
        ]
        if isinstance(optimizer, FusedAdamW):
            return args, {**kwargs, "grad_scale": self.grad_scale}
        grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
        if grads and self.grad_scale != 1.0:
            torch._foreach_mul_(grads, self.grad_scale)
        return args, kwargs

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        optimizer.param_groups = self._groups
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate


@torch.no_grad()
def pull_back(
    weights: list[Tensor],
    before: list[Tensor],
    radius: float,
    norm: Callable[[list[Tensor]], Tensor],
) -> bool:
    """Into the ball of `radius` around `before`, which it overwrites. True if they were outside."""
    way_back = before
    torch._foreach_sub_(way_back, weights)
    distance = float(norm(way_back))
    if distance > radius:
        torch._foreach_add_(weights, way_back, alpha=1 - radius / distance)
    return distance > radius
