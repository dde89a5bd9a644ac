"""LayerNorm, alone or fused with the bias, dropout and residual before it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import as_matrix, check_norm, chunk_sums, widened


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float = 1e-5) -> Tensor:
    """LayerNorm over the last axis, in x's dtype. x: [..., width]. weight, bias: [width]."""
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    check_norm(x, **given)
    name = backend.name_for(x, *given.values())
    if name == backend.REFERENCE:
        return reference(x, weight, bias, eps).to(x.dtype)
    if name == backend.TORCH:
        return in_torch(x, weight, bias, eps).to(x.dtype)
    vectors = weight.contiguous(), None if bias is None else bias.contiguous()
    return _forward(as_matrix(x), None, None, *vectors, None, eps, 0.0, name).view(x.shape)


def add_layer_norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    dropout: float | masks.Drawn = 0.0,
) -> Tensor:
    """LayerNorm(dropout(x + x_bias) + residual). x, residual: [..., width]. The rest: [width].

    The result has the residual's dtype, so under autocast that stream stays in fp32.
    """
    name = _checked_name(x, x_bias, residual, weight, bias)
    if name == backend.TORCH:
        dropped = F.dropout(x + x_bias, masks.rate_of(dropout))
        return in_torch(dropped + residual, weight, bias, eps).to(residual.dtype)
    rate, seed = masks.drawn(dropout, x.device)
    if name == backend.REFERENCE:
        return _fused_reference(eps, rate, seed, x, x_bias, residual, weight, bias)
    addends = as_matrix(x), x_bias.contiguous(), as_matrix(residual)
    vectors = weight.contiguous(), bias.contiguous()
    return _forward(*addends, *vectors, seed, eps, rate, name).view(x.shape)


def add_layer_norm_with_copy(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float,
    dropout: masks.Drawn,
) -> tuple[Tensor, Tensor | None]:
    """`add_layer_norm` of matrices and, where the kernel can write it too, that in x's dtype.

    Under autocast the next product reads the copy. That saves the launches of two casts, and of the
    sum of the two gradients.
    """
    tensors = x, x_bias, residual, weight, bias
    if x.is_cpu or x.dtype == residual.dtype or _checked_name(*tensors) != backend.TRITON:
        return add_layer_norm(*tensors, eps=eps, dropout=dropout), None
    contiguous = (each.contiguous() for each in tensors)
    return _forward_with_copy(*contiguous, dropout.seed, eps, dropout.rate, backend.TRITON)


def _checked_name(x: Tensor, x_bias: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> str:
    check_norm(x, x_bias=x_bias, weight=weight, bias=bias)
    if residual.shape != x.shape:
        raise ValueError(f"residual must have shape {list(x.shape)}; got {list(residual.shape)}")
    return backend.name_for(x, x_bias, residual, weight, bias)


def in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """On a GPU torch's kernel takes one dtype."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    return F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), bias, eps)


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    centred = widened(x) - widened(x).mean(-1, keepdim=True)
    scaled = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return scaled if bias is None else scaled + bias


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
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
) -> Tensor:
    out = _allocate(x, x_bias, residual)
    kernels = backend.kernels(name, "layer_norm")
    kernels.forward(x, x_bias, residual, weight, bias, eps, rate, seed, out)
    return out


def _allocate_with_copy(
    x: Tensor, _: Tensor, residual: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(residual), torch.empty_like(x)


@op("layer_norm_with_copy", _allocate_with_copy)
def _forward_with_copy(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    eps: float,
    rate: float,
    name: str,
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_with_copy(x, x_bias, residual)
    kernels = backend.kernels(name, "layer_norm")
    kernels.forward(x, x_bias, residual, weight, bias, eps, rate, seed, *outputs)
    return outputs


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
    grad_copy: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = backend.kernels(name, "layer_norm")
    grads, sums = _allocate_grads(x, residual), chunk_sums(name, grad, 3)
    arguments = grad, x, x_bias, residual, weight, eps, rate, seed, *grads, sums
    if grad_copy is None:
        kernels.backward(*arguments)
    else:
        kernels.backward(*arguments, grad_copy)
    return *grads, sums.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, x_bias, residual, weight, bias, seed, *ctx.options = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x, x_bias, residual, weight, seed)


def _differentiate(
    ctx: Any, grad: Tensor, grad_copy: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    x, x_bias, residual, weight, seed = ctx.saved_tensors
    if modes.needs_torch_gradient(grad):
        grad = grad if grad_copy is None else grad + grad_copy
        (eps, rate, _), bias = ctx.options, torch.zeros_like(weight)  # No gradient depends on it.
        if residual is None:
            alone = partial(reference, eps=eps)
            grad_x, grad_weight, grad_bias = modes.torch_gradient(alone, [x, weight, bias], grad)
            return grad_x, None, None, grad_weight, grad_bias if ctx.has_bias else None, *[None] * 4
        fused = partial(_fused_reference, eps, rate, seed)
        return *modes.torch_gradient(fused, [x, x_bias, residual, weight, bias], grad), *[None] * 4
    grad_copy = None if grad_copy is None else grad_copy.contiguous()
    grad_x, grad_residual, sums = _backward(
        grad.contiguous(), x, x_bias, residual, weight, seed, *ctx.options, grad_copy
    )
    if x_bias is None or x_bias.dtype == weight.dtype:
        sums = sums.to(weight.dtype)  # Autograd would cast each row by itself.
    grad_weight, grad_bias, grad_x_bias = sums
    if residual is None:
        grad_x_bias = grad_residual = None
    vectors = grad_weight, grad_bias if ctx.has_bias else None
    return grad_x, grad_x_bias, grad_residual, *vectors, *[None] * 4


_forward.set_gradient(_save, _differentiate)
_forward_with_copy.set_gradient(_save, _differentiate)
