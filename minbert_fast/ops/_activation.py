"""A feed-forward block's activation, in one pass: after a linear layer's bias, or as a gate."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import as_matrix, check_vectors, chunk_sums, widened

_IN_TORCH: dict[str, Any] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """gelu(x + bias), in x's dtype. x: [..., width]. bias: [width]."""
    return bias_activation(x, bias, "gelu")


def bias_activation(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    """As `bias_gelu`, with any of `abi.ACTIVATIONS`."""
    check_vectors(x, bias=bias)
    name = backend.name_for(x, bias)
    if name == backend.REFERENCE:
        return reference(x, bias, activation)
    if name == backend.TORCH:
        return _IN_TORCH[activation](x + bias.to(x.dtype))
    return _forward(as_matrix(x), bias.contiguous(), activation, name).view(x.shape)


def gate(x: Tensor, activation: str, dropout: float | masks.Drawn = 0.0) -> Tensor:
    """dropout(activation(a) * b). x: [tokens, 2 * width], which is a beside b."""
    if x.dim() != 2 or x.shape[1] % 2 or not x.shape[1]:
        raise ValueError(f"a gate takes [tokens, 2 * width]; got {list(x.shape)}")
    name = backend.name_for(x)
    if name == backend.TORCH:
        a, b = x.chunk(2, 1)
        return F.dropout(_IN_TORCH[activation](a) * b, masks.rate_of(dropout))
    rate, seed = masks.drawn(dropout, x.device)
    if name == backend.REFERENCE:
        return gate_reference(x, seed, activation, rate)
    return _gate_forward(x.contiguous(), seed, activation, rate, name)


def reference(x: Tensor, bias: Tensor, activation: str = "gelu") -> Tensor:
    return _activated(widened(x) + bias, activation).to(x.dtype)


def gate_reference(x: Tensor, seed: Tensor | None, activation: str, rate: float) -> Tensor:
    a, b = widened(x).chunk(2, 1)
    return masks.reference(_activated(a, activation) * b, rate, seed).to(x.dtype)


def _activated(z: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return z * 0.5 * torch.erfc(z * -(0.5**0.5))
    return _IN_TORCH[activation](z)


@op("bias_activation", lambda x, *_: torch.empty_like(x))
def _forward(x: Tensor, bias: Tensor, activation: str, name: str) -> Tensor:
    out = memory.empty(x)
    backend.kernels(name, "activation").forward(x, bias, activation, out)
    return out


@op("bias_activation_backward", lambda _, x, bias, *__: tuple(map(torch.empty_like, (x, bias))))
def _backward(
    grad: Tensor, x: Tensor, bias: Tensor, activation: str, name: str
) -> tuple[Tensor, Tensor]:
    grad_x, sums = memory.empty(x), chunk_sums(name, grad, 1)
    backend.kernels(name, "activation").backward(grad, x, bias, activation, grad_x, sums)
    return grad_x, sums.sum((0, 1)).to(bias.dtype)


def _allocate_gated(x: Tensor, *_: Any) -> Tensor:
    return memory.empty(x, (x.shape[0], x.shape[1] // 2))


@op("gate", _allocate_gated)
def _gate_forward(
    x: Tensor, seed: Tensor | None, activation: str, rate: float, name: str
) -> Tensor:
    out = _allocate_gated(x)
    backend.kernels(name, "activation").gate_forward(x, activation, rate, seed, out)
    return out


@op("gate_backward", lambda _, x, *__: torch.empty_like(x))
def _gate_backward(
    grad: Tensor, x: Tensor, seed: Tensor | None, activation: str, rate: float, name: str
) -> Tensor:
    grad_x = memory.empty(x)
    backend.kernels(name, "activation").gate_backward(grad, x, activation, rate, seed, grad_x)
    return grad_x


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias_or_seed, *ctx.options = inputs
    ctx.save_for_backward(x, bias_or_seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if modes.needs_torch_gradient(grad):
        in_torch = partial(reference, activation=ctx.options[0])
        return *modes.torch_gradient(in_torch, ctx.saved_tensors, grad), None, None
    return *_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.options), None, None


def _differentiate_gate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, seed), (activation, rate, _) = ctx.saved_tensors, ctx.options
    if modes.needs_torch_gradient(grad):
        in_torch = partial(gate_reference, seed=seed, activation=activation, rate=rate)
        return *modes.torch_gradient(in_torch, [x], grad), *[None] * 4
    return _gate_backward(grad.contiguous(), x, seed, *ctx.options), *[None] * 4


_forward.set_gradient(_save, _differentiate)
_gate_forward.set_gradient(_save, _differentiate_gate)
