"""One parameter's step, as every kernel takes it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
STATE_TENSORS = (*MOMENTS, "master")


class Update(NamedTuple):
    """Its state's count already includes this step."""

    param: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    group: dict[str, Any]
    rows: Tensor | None = None  # Where `grad` holds only these rows.

    @property
    def step(self) -> float:
        """The bias corrections fade as steps pass, so an endless count turns them off."""
        return float(self.state["step"]) if self.group.get("bias_correction", True) else math.inf

    def addresses(self) -> list[int]:
        """Of the parameter, its gradient, its master and its three moments. 0 for an absent one."""
        param, grad, state, group, _ = self
        peak = state["max_exp_avg_sq"] if group["amsgrad"] else None
        tensors = param, grad, state.get("master"), state["exp_avg"], state["exp_avg_sq"], peak
        return [0 if each is None else each.data_ptr() for each in tensors]


class Coefficients(NamedTuple):
    """As in csrc/common/adamw.h."""

    grad_sign: float
    decay: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    inv_sqrt_bias2: float
    eps: float

    @classmethod
    def of(cls, group: dict[str, Any], step: float) -> "Coefficients":
        lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        return cls(
            grad_sign=-1.0 if group["maximize"] else 1.0,
            decay=1.0 - lr * group["weight_decay"],
            one_minus_beta1=1.0 - beta1,
            beta2=beta2,
            one_minus_beta2=1.0 - beta2,
            step_size=lr / (1.0 - beta1**step),
            inv_sqrt_bias2=1.0 / math.sqrt(1.0 - beta2**step),
            eps=group["eps"],
        )


def coefficients_of(updates: Sequence[Update]) -> list[Coefficients]:
    """Most of a group's updates share theirs."""
    keys = [(id(update.group), update.step) for update in updates]
    groups = {key: update.group for key, update in zip(keys, updates, strict=True)}
    known = {key: Coefficients.of(group, step=key[1]) for key, group in groups.items()}
    return [known[key] for key in keys]


def count_steps(counts: list[Tensor], steps: int) -> None:
    # Given a number, torch would make a tensor of it for each count.
    torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=steps)
