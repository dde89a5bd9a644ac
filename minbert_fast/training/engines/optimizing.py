"""AdamW as both engines run it: its groups, its state, and which groups a step moves."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.settings.schema import Settings
from minbert_fast.training.engines.engine import MOMENTS, Setup
from minbert_fast.training.plan import StagePlan, module_of

# The tensors that the optimizer updates, each with the index of its parameter group.
Grouped = Iterable[tuple[int, Tensor]]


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
    model: MultitaskModel, plan: StagePlan, settings: Settings, setup: Setup
) -> tuple[dict[str, Tensor], torch.optim.Optimizer]:
    """Freezes what the stage does not train. Returns the other parameters, and their optimizer."""
    model.requires_grad_(False)
    stage, depths, trainable = plan.stage, model.encoder.depths(), {}
    members: dict[tuple[str, float, bool], list[Tensor]] = defaultdict(list)
    for name in plan.trainable:
        param = model.get_parameter(name)
        lr_scale = stage.layer_lr_decay ** depths.get(param, 0)
        members[module_of(name), lr_scale, param.dim() > 1].append(param)
        trainable[name] = param.requires_grad_()
    groups = [
        {
            "params": params,
            "module": module,
            "lr_scale": lr_scale,
            "weight_decay": stage.weight_decay if decays else 0.0,
        }
        for (module, lr_scale, decays), params in members.items()
    ]
    options = {"lr": stage.lr, "betas": settings.betas, "eps": settings.eps}
    return trainable, setup.optimizer_class(groups, **options)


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
        # Scaled here, as DeepSpeed's schedulers give every group the same rate.
        self._rates = [group["lr"] for group in self._groups]
        for group in self._groups:
            group["lr"] *= group.get("lr_scale", 1.0)  # A checkpoint of format 1 has none.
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


def state_of(optimizer: torch.optim.Optimizer, tensor: Tensor) -> dict[str, Tensor]:
    """A head that has been idle so far gets the state that its first step would create."""
    state = optimizer.state[tensor]
    if "step" not in state:
        is_ours = isinstance(optimizer, FusedAdamW)
        state["step"] = torch.zeros((), device="cpu" if is_ours else tensor.device)
    for kind in MOMENTS:
        if kind not in state:
            state[kind] = torch.zeros_like(tensor)
    return state


def step_counts(optimizer: torch.optim.Optimizer, tensors: Grouped) -> list[int]:
    """Of each parameter group. Apex counts them in the group, and torch in the state."""
    counts = [group.get("step", 0) for group in optimizer.param_groups]
    for group, tensor in tensors:
        counts[group] = max(counts[group], int(state_of(optimizer, tensor)["step"]))
    return counts


def set_step_counts(optimizer: torch.optim.Optimizer, tensors: Grouped, counts: list[int]) -> None:
    for group, tensor in tensors:
        optimizer.param_groups[group]["step"] = counts[group]
        state_of(optimizer, tensor)["step"].fill_(counts[group])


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
