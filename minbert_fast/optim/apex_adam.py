"""Apex's face for the fused optimizer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from minbert_fast.ops.rows import widened
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.optim.update import Update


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

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
        *,
        grad_scale: Tensor | float = 1.0,
    ) -> Any:
        """As in Apex, the four after `closure` must be None, and `grad_scaler` does nothing."""
        if any(each is not None for each in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "grads, output_params, scale and grad_norms must be None, as in Apex; set each "
                "parameter's .grad, and use grad_scale to undo a loss scale"
            )
        return self._step(closure, grad_scale)

    def _count(self, updates: list[Update]) -> None:
        # Apex counts in each group, with or without gradients, and its users' schedules read that.
        for group in self.param_groups:
            if "step" not in group and group["params"]:  # It may go on from torch's state.
                group["step"] = max(self.state.get(p, {}).get("step", 0) for p in group["params"])
            if group["params"]:
                group["step"] = int(group["step"]) + 1
        for update in updates:
            update.state["step"].fill_(update.group["step"])

    def _apply(self, updates: list[Update], grad_scale: Tensor | float) -> None:
        if self.adam_w_mode or not any(update.group["weight_decay"] for update in updates):
            return kernels.apply(updates, grad_scale)
        for param, grad, state, group, _ in updates:
            # A master that no longer rounds to its parameter is stale, as in the kernel.
            master = state.get("master", param)
            weight = master.where(master.to(param.dtype) == param, param)
            dense = grad.to_dense()  # The penalty reaches every row.
            penalised = (widened(dense) * grad_scale).add_(weight, alpha=group["weight_decay"])
            kernels.apply([Update(param, penalised, state, group | {"weight_decay": 0})], 1.0)
