"""A pre-norm layer's sum of its branch and the residual stream."""

from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import backend, memory
from minbert_fast.ops.registration import op


def add_to_residual(residual: Tensor, x: Tensor) -> Tensor:
    """In the residual's dtype. On a CPU torch would fault each result's memory in afresh."""
    if residual.is_cpu and backend.name_for(residual, x) == backend.CPU:
        return _forward(residual, x)
    return (residual + x).to(residual.dtype)


@op("add_to_residual", lambda residual, _: residual.new_empty(residual.shape))
def _forward(residual: Tensor, x: Tensor) -> Tensor:
    return torch.add(residual, x, out=memory.empty(residual))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.dtype = inputs[1].dtype


_forward.set_gradient(_save, lambda ctx, grad: (grad, grad.to(ctx.dtype)))
