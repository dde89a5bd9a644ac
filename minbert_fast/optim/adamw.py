"""The optimizer's torch face: arguments, state and the order of a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from minbert_fast.optim import kernels, sharding
from minbert_fast.optim.update import MOMENTS, STATE_TENSORS, Update, count_steps

# Code that finds an AdamW may read these. They change nothing here.
_TORCH_OPTIONS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class FusedAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass over memory: clip, decay, update and the 16-bit copy.

    A 16-bit parameter gets an fp32 master weight and fp32 moments, so small updates are not lost.
    `max_grad_norm` clips by the norm over all groups, as `clip_grad_norm_` would, but leaves
    `.grad` as it is. `foreach` and `fused` choose among torch's implementations, and do nothing.
    A sparse gradient gives the dense one's result, with less work on a CPU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        for name, wanted in (("capturable", capturable), ("differentiable", differentiable)):
            if wanted:
                own = type(self).__name__
                raise ValueError(f"{own} does not support {name}=True; use torch.optim.AdamW")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more; got {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"betas must be two numbers from 0 up to, not including, 1; got {betas}"
            )
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None; got {max_grad_norm}")
        self._registered: set[Tensor] = set()
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "max_grad_norm": max_grad_norm,
        }
        defaults |= _TORCH_OPTIONS | {"decoupled_weight_decay": True}
        torch.optim.Optimizer.__init__(self, params, defaults)
        if any(group["max_grad_norm"] is not None for group in self.param_groups):
            sharding.refuse_sharding_caller(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._registered.update(self.param_groups[-1]["params"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_registered": self._registered}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Not AdamW's, which needs a step count with each parameter. Apex's states have none.
        torch.optim.Optimizer.__setstate__(self, state)

    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_scale: Tensor | float = 1.0
    ) -> Any:
        """One update. `grad_scale` multiplies every gradient first, at no cost: use it to undo a
        loss scale, or to clip by a norm that was taken over several ranks."""
        return self._step(closure, grad_scale)

    @torch.no_grad()
    def _step(self, closure: Callable[[], Any] | None, grad_scale: Tensor | float) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        updates = [
            Update(param, grad, self._checked_state(param, grad, group), group)
            for group in self.param_groups
            for param in group["params"]
            if (grad := param.grad) is not None
        ]
        if updates and (max_norm := self._max_grad_norm()) is not None:
            norm = kernels.sum_of_squares(update.grad for update in updates).sqrt()
            grad_scale = grad_scale * kernels.clip_scale((norm * grad_scale).abs(), max_norm)
        self._count(updates)
        self._apply(updates, grad_scale)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a `torch.optim.AdamW`."""
        loaded: dict[str, Any] = {}

        def set_aside(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            loaded.update(final)
            return _without_state_tensors(final)

        # Hooks, so that this sees what the user's pre-hooks return, and their post-hooks see this.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self._restore(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        self._fill_groups()
        keys, params = _members(state_dict["param_groups"]), _members(self.param_groups)
        for key, param in zip(keys, params, strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if name == "step":
                    self.state[param][name] = _step_count(float(saved))
                elif name in STATE_TENSORS:
                    self.state[param][name] = _state_copy(saved, param)

    def _count(self, updates: list[Update]) -> None:
        # ZeRO calls step() once per group, so the count lives with the parameter.
        if updates:
            count_steps([update.state["step"] for update in updates], 1)

    def _apply(self, updates: list[Update], grad_scale: Tensor | float) -> None:
        kernels.apply(updates, grad_scale)

    def _fill_groups(self) -> None:
        for group in self.param_groups:
            group.update(self.defaults | group)

    def _max_grad_norm(self) -> float | None:
        limits = {group["max_grad_norm"] for group in self.param_groups}
        if len(limits) > 1:
            raise ValueError(f"max_grad_norm covers all groups, so they must agree; got {limits}")
        limit = limits.pop()
        if limit is not None:
            sharding.refuse_shards(_members(self.param_groups), self._registered)
        return limit

    def _checked_state(
        self, param: Tensor, grad: Tensor, group: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Creates what is missing, and checks the rest, as the kernels take raw pointers."""
        state = self.state[param]
        if not isinstance(state.get("step"), Tensor):
            state["step"] = _step_count(state.get("step", 0))
        for name in MOMENTS if group["amsgrad"] else MOMENTS[:2]:
            if name not in state:
                state[name] = _state_copy(param, param).zero_()
        if kernels.state_dtype(param) == param.dtype:
            state.pop("master", None)
        elif "master" not in state:
            state["master"] = _state_copy(param, param)
        shape, device = param.shape, param.device
        for name in ("gradient", *STATE_TENSORS):
            tensor = grad if name == "gradient" else state.get(name)
            if tensor is not None and (tensor.shape != shape or tensor.device != device):
                raise RuntimeError(
                    f"a parameter is {list(shape)} on {device}, but its {name} is "
                    f"{list(tensor.shape)} on {tensor.device}"
                )
        return state


def _members(groups: list[dict[str, Any]]) -> list[Any]:
    """Their parameters or, in a state dict, the keys that stand for those."""
    return [member for group in groups for member in group["params"]]


def _without_state_tensors(state_dict: dict[str, Any]) -> dict[str, Any]:
    """torch would cast them to each parameter's dtype, which rounds an fp32 master."""
    state = dict(state_dict["state"])
    for key in state.keys() & _members(state_dict["param_groups"]):
        state[key] = {name: x for name, x in state[key].items() if name not in STATE_TENSORS}
    return state_dict | {"state": state}


def _step_count(steps: float) -> Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def _state_copy(values: Tensor, param: Tensor) -> Tensor:
    return values.detach().to(
        param.device, kernels.state_dtype(param), copy=True, memory_format=torch.contiguous_format
    )
