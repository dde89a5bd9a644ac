"""A linear layer on the result of a cheap step, which the backward pass computes again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import _linear, backend, modes

Step = Callable[..., Tensor]
# With fewer, the weights and their moments take most of the memory anyway.
_FEWEST_TOKENS = 2048


def linear_after(step: Step, inputs: Sequence[Tensor], weight: Tensor, int8: bool) -> Tensor:
    """step(*inputs) weight^T. The step keeps its inputs for its own gradient, so in a long batch
    on a CPU its result is not kept too. It must give the same result each time."""
    if _saves_memory(inputs, weight):
        with torch.no_grad():
            x = step(*inputs)
        if precision := _linear.our_precision(x, [weight], int8):
            return _LinearAfter.apply(step, precision, x, weight.contiguous(), *inputs)
    return _linear.linear(step(*inputs), [weight], int8=int8)


def _saves_memory(inputs: Sequence[Tensor], weight: Tensor) -> bool:
    if torch.compiler.is_compiling():  # A compiler decides by itself what to keep.
        return False
    is_kept = torch.is_grad_enabled() and weight.requires_grad
    is_long = len(inputs[0]) >= _FEWEST_TOKENS
    return is_kept and is_long and backend.name_for(*inputs, weight) == backend.CPU


class _LinearAfter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, precision: torch.dtype, x: Tensor, weight: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.step, ctx.precision = step, precision
        ctx.save_for_backward(weight, *inputs)
        return _linear.in_precision(x, precision, None, [weight])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, *inputs = saved = ctx.saved_tensors
        if modes.needs_torch_gradient(grad):

            def whole(weight: Tensor, *inputs: Tensor) -> Tensor:
                return F.linear(ctx.step(*inputs).to(grad.dtype), weight.to(grad.dtype))

            return None, None, None, *modes.torch_gradient(whole, saved, grad)
        with torch.enable_grad():
            x = ctx.step(*(inputs := [each.detach().requires_grad_() for each in inputs]))
        grad_x, grad_weight = _linear.gradients(
            grad.contiguous(), x.detach(), [weight], x.dtype, ctx.precision, None
        )
        return None, None, None, grad_weight, *torch.autograd.grad(x, inputs, grad_x)
