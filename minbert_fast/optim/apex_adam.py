"""Apex's face for the fused optimizer."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from minbert_fast.ops.rows import widened
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW


class FusedAdam(FusedAdamW):
    """Takes the arguments, defaults and state dicts of Apex's `FusedAdam`, on a CPU or a GPU.

    A 16-bit parameter always gets an fp32 master weight, whatever `master_weights` says.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, capturable=capturable)
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none
        self.defaults["bias_correction"] = bias_correction
        self._fill_groups()

    def __getstate__(self) -> dict[str, Any]:
        modes = {"adam_w_mode": self.adam_w_mode, "set_grad_none": self.set_grad_none}
        return super().__getstate__() | modes

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _apply(self, updates: list[kernels.Update], grad_scale: Tensor | float) -> None:
        # Apex counts steps in the group, where its users' schedules read them.
        for group, state in {id(each.group): (each.group, each.state) for each in updates}.values():
            group["step"] = int(group.get("step", state["step"] - 1)) + 1
        for update in updates:
            update.state["step"].fill_(update.group["step"])
        if self.adam_w_mode or not any(update.group["weight_decay"] for update in updates):
            return kernels.apply(updates, grad_scale)
        for param, grad, state, group in updates:
            # A master that no longer rounds to its parameter is stale, as in the kernel.
            master = state.get("master", param)
            weight = master.where(master.to(param.dtype) == param, param)
            penalised = (widened(grad) * grad_scale).add_(weight, alpha=group["weight_decay"])
            kernels.apply(
                [kernels.Update(param, penalised, state, group | {"weight_decay": 0})], 1.0
            )
