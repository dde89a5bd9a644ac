"""LayerNorm, alone or fused with the bias, dropout and residual before it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import as_matrix, check_norm, chunk_sums, widened


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    """LayerNorm over the last axis, in x's dtype. x: [..., width]. weight, bias: [width]."""
    check_norm(x, weight=weight, bias=bias)
    name = backend.name_for(x, weight, bias)
    if name == backend.REFERENCE:
        return reference(x, weight, bias, eps).to(x.dtype)
    vectors = weight.contiguous(), bias.contiguous()
    return _forward(as_matrix(x), None, None, *vectors, None, eps, 0.0, name).view(x.shape)


def add_layer_norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    dropout: float = 0.0,
) -> Tensor:
    """LayerNorm(dropout(x + x_bias) + residual). x, residual: [..., width]. The rest: [width].

    The result has the residual's dtype, so under autocast that stream stays in fp32.
    """
    check_norm(x, x_bias=x_bias, weight=weight, bias=bias)
    if residual.shape != x.shape:
        raise ValueError(f"residual must have shape {list(x.shape)}; got {list(residual.shape)}")
    name = backend.name_for(x, x_bias, residual, weight, bias)
    seed = masks.draw_seed(dropout, x.device)
    if name == backend.REFERENCE:
        return _fused_reference(eps, dropout, seed, x, x_bias, residual, weight, bias)
    addends = as_matrix(x), x_bias.contiguous(), as_matrix(residual)
    vectors = weight.contiguous(), bias.contiguous()
    return _forward(*addends, *vectors, seed, eps, dropout, name).view(x.shape)


def reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = widened(x) - widened(x).mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


def _fused_reference(eps: float, rate: float, seed: Tensor | None, *tensors: Tensor) -> Tensor:
    x, x_bias, residual, weight, bias = tensors
    dropped = masks.reference(widened(as_matrix(x)) + x_bias, rate, seed).view(x.shape)
    return reference(dropped + residual, weight, bias, eps).to(residual.dtype)


def _allocate(x: Tensor, x_bias: Tensor | None, residual: Tensor | None, *_: Any) -> Tensor:
    return memory.empty(x if residual is None else residual)


@op("layer_norm", _allocate)
def _forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
) -> Tensor:
    out = _allocate(x, x_bias, residual)
    kernels = backend.kernels(name, "layer_norm")
    kernels.forward(x, x_bias, residual, weight, bias, eps, rate, seed, out)
    return out


def _allocate_grads(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    # An op cannot return None, so an absent residual's gradient is empty.
    return memory.empty(x), x.new_empty(0) if residual is None else memory.empty(residual)


def _fake_grads(grad: Tensor, x: Tensor, _: Any, residual: Tensor | None, *rest: Any) -> Any:
    return *_allocate_grads(x, residual), x.new_empty((3, x.shape[1]), dtype=torch.float32)


@op("layer_norm_backward", _fake_grads)
def _backward(
    grad: Tensor,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = backend.kernels(name, "layer_norm")
    grads, sums = _allocate_grads(x, residual), chunk_sums(name, grad, 3)
    kernels.backward(grad, x, x_bias, residual, weight, eps, rate, seed, *grads, sums)
    return *grads, sums.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, x_bias, residual, weight, _bias, seed, *ctx.options = inputs
    ctx.save_for_backward(x, x_bias, residual, weight, seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, x_bias, residual, weight, seed = ctx.saved_tensors
    if modes.needs_torch_gradient(grad):
        (eps, rate, _), bias = ctx.options, torch.zeros_like(weight)  # No gradient depends on it.
        if residual is None:
            alone = partial(reference, eps=eps)
            grad_x, *vectors = modes.torch_gradient(alone, [x, weight, bias], grad)
            return grad_x, None, None, *vectors, *[None] * 4
        fused = partial(_fused_reference, eps, rate, seed)
        return *modes.torch_gradient(fused, [x, x_bias, residual, weight, bias], grad), *[None] * 4
    grad_x, grad_residual, (grad_weight, grad_bias, grad_x_bias) = _backward(
        grad.contiguous(), x, x_bias, residual, weight, seed, *ctx.options
    )
    if residual is None:
        grad_x_bias = grad_residual = None
    # Autograd casts the fp32 sums to each parameter's dtype.
    return grad_x, grad_x_bias, grad_residual, grad_weight, grad_bias, *[None] * 4


_forward.set_gradient(_save, _differentiate)
