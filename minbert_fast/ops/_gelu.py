"""A linear layer's bias and the exact GELU, in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import as_matrix, check_vectors, chunk_sums, widened


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """gelu(x + bias), in x's dtype. x: [..., width]. bias: [width]."""
    check_vectors(x, bias=bias)
    name = backend.name_for(x, bias)
    if name == backend.REFERENCE:
        return reference(x, bias)
    if name == backend.TORCH:
        return F.gelu(x + bias.to(x.dtype))
    return _forward(as_matrix(x), bias.contiguous(), name).view(x.shape)


def reference(x: Tensor, bias: Tensor) -> Tensor:
    z = widened(x) + bias
    return (z * 0.5 * torch.erfc(z * -(0.5**0.5))).to(x.dtype)


@op("bias_gelu", lambda x, *_: torch.empty_like(x))
def _forward(x: Tensor, bias: Tensor, name: str) -> Tensor:
    out = memory.empty(x)
    backend.kernels(name, "gelu").forward(x, bias, out)
    return out


@op("bias_gelu_backward", lambda grad, x, bias, _: (torch.empty_like(x), torch.empty_like(bias)))
def _backward(grad: Tensor, x: Tensor, bias: Tensor, name: str) -> tuple[Tensor, Tensor]:
    kernels = backend.kernels(name, "gelu")
    grad_x, sums = memory.empty(x), chunk_sums(name, grad, 1)
    kernels.backward(grad, x, bias, grad_x, sums)
    return grad_x, sums.sum((0, 1)).to(bias.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.backend = inputs
    ctx.save_for_backward(x, bias)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if modes.needs_torch_gradient(grad):
        return *modes.torch_gradient(reference, ctx.saved_tensors, grad), None
    return *_backward(grad.contiguous(), *ctx.saved_tensors, ctx.backend), None


_forward.set_gradient(_save, _differentiate)
