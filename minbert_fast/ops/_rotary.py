"""Rotary positions (Su et al., 2021), for packed queries and keys."""

from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import widened


def rotary(qkv: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """In each query and key, element i turns with element i + head_size / 2. The values stay.

    qkv: [tokens, 3, heads, head_size]. cosines, sines: [tokens, head_size / 2], with no gradient.
    """
    if qkv.dim() != 4 or qkv.shape[1] != 3 or qkv.shape[3] % 2:
        raise ValueError(f"qkv must be [tokens, 3, heads, an even size]; got {list(qkv.shape)}")
    if not cosines.shape == sines.shape == (shape := (qkv.shape[0], qkv.shape[3] // 2)):
        raise ValueError(f"cosines and sines must be {list(shape)}; got {list(sines.shape)}")
    name = backend.name_for(qkv, cosines, sines)
    if name in (backend.REFERENCE, backend.TORCH):
        return reference(qkv, cosines, sines)
    turns = (each.detach().float().contiguous() for each in (cosines, sines))
    return _turn(qkv.contiguous(), *turns, 1.0, name)


def reference(qkv: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    queries_and_keys, values = qkv.split([2, 1], 1)
    a, b = widened(queries_and_keys).chunk(2, -1)
    cosines, sines = cosines[:, None, None], sines[:, None, None]
    turned = torch.cat([a * cosines - b * sines, b * cosines + a * sines], -1)
    return torch.cat([turned.to(qkv.dtype), values], 1)


@op("rotary", lambda qkv, *_: torch.empty_like(qkv))
def _turn(qkv: Tensor, cosines: Tensor, sines: Tensor, direction: float, name: str) -> Tensor:
    out = memory.empty(qkv)
    backend.kernels(name, "rotary").turn(qkv, cosines, sines, direction, out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _qkv, cosines, sines, ctx.direction, ctx.backend = inputs
    ctx.save_for_backward(cosines, sines)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient turns back."""
    cosines, sines = ctx.saved_tensors
    if modes.needs_torch_gradient(grad):
        return reference(grad, cosines, -ctx.direction * sines), *[None] * 4
    return _turn(grad.contiguous(), cosines, sines, -ctx.direction, ctx.backend), *[None] * 4


_turn.set_gradient(_save, _differentiate)
