"""The encoder's linear layers: torch's products, or ours where a processor suits them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, native
from minbert_fast.ops.cpu.product import multiply, operand


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Tensor:
    """Up to three layers that read the same x: [tokens, width], with their outputs side by side."""
    # Joined anew each time: ZeRO's writes leave no trace on a tensor, so a copy would go stale.
    bias = torch.cat(list(biases)) if biases else None
    if not _is_ours(x, weights):
        return F.linear(x, weights[0] if len(weights) == 1 else torch.cat(list(weights)), bias)
    parts = [weight.contiguous() for weight in weights]
    return _forward(x.contiguous(), parts, None if bias is None else bias.float())


@torch.compiler.assume_constant_result
def has_own_products() -> bool:
    """Ours use AVX-512's bf16 dot product. Where there is AMX, torch's have a faster unit."""
    return (
        torch.cpu._is_avx512_bf16_supported()
        and not torch.cpu._is_amx_tile_supported()
        and hasattr(native.cpu_library(), "minbert_product")
    )


def _is_ours(x: Tensor, weights: Sequence[Tensor]) -> bool:
    if not x.is_cpu or x.numel() == 0:
        return False
    first = weights[0]
    if torch.is_autocast_enabled("cpu"):
        in_bf16 = torch.get_autocast_dtype("cpu") == torch.bfloat16
    else:
        in_bf16 = x.dtype == first.dtype == torch.bfloat16
    # Shapes that do not fit go to torch, which names the fault.
    shape = (len(first), x.shape[1])
    fits = len(first) > 0 and all((w.shape, w.dtype) == (shape, first.dtype) for w in weights)
    return in_bf16 and fits and backend.name_for(x, *weights) == backend.CPU and has_own_products()


def _allocate(x: Tensor, weights: list[Tensor], *_: Any) -> Tensor:
    return memory.empty(x, (x.shape[0], len(weights) * len(weights[0])), torch.bfloat16)


@torch.library.custom_op("minbert::linear", mutates_args=())
def _forward(x: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
    return multiply(operand([x]), operand(weights), _allocate(x, weights), bias)


def _allocate_input_gradient(grad: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return memory.empty(grad, (grad.shape[0], weights[0].shape[1]), dtype)


@torch.library.custom_op("minbert::linear_input_backward", mutates_args=())
def _input_gradient(grad: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    left, right = operand([grad]), operand(weights, transposed=True)
    return multiply(left, right, _allocate_input_gradient(grad, weights, dtype))


def _allocate_weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.empty(x, (grad.shape[1], x.shape[1]), dtype)


@torch.library.custom_op("minbert::linear_weight_backward", mutates_args=())
def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    left, right = operand([grad], transposed=True), operand([x], transposed=True)
    return multiply(left, right, _allocate_weight_gradient(grad, x, dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, bias = inputs
    # Only the weights' gradient reads x.
    ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)
    ctx.x_dtype, ctx.x_learns = x.dtype, x.requires_grad
    ctx.bias_learns = bias is not None and bias.requires_grad


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, *weights), grad = ctx.saved_tensors, grad.contiguous()
    grad_weights: Sequence[Tensor | None] = [None] * len(weights)
    if x is not None:
        grad_weights = _weight_gradient(grad, x, weights[0].dtype).chunk(len(weights))
    return (
        _input_gradient(grad, weights, ctx.x_dtype) if ctx.x_learns else None,
        list(grad_weights),
        grad.sum(0).float() if ctx.bias_learns else None,
    )


_forward.register_fake(_allocate)
_forward.register_autograd(_differentiate, setup_context=_save)
_input_gradient.register_fake(_allocate_input_gradient)
_weight_gradient.register_fake(_allocate_weight_gradient)
