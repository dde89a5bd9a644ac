"""Self-attention within each sequence of a packed batch."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.packing import Packing
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import widened

MAX_HEAD_SIZE = 128


def attention(qkv: Tensor, packing: Packing, *, dropout: float | masks.Drawn = 0.0) -> Tensor:
    """dropout(softmax(q k^T / sqrt(head_size))) v, for each sequence and head.

    qkv: [tokens, 3, heads, head_size]. Returns [tokens, heads, head_size].
    """
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, head_size]; got {list(qkv.shape)}")
    if not 0 < qkv.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"the head size must be from 1 to {MAX_HEAD_SIZE}; got {qkv.shape[3]}")
    if packing.tokens != qkv.shape[0]:
        raise ValueError(f"the packing has {packing.tokens} tokens, but qkv has {qkv.shape[0]}")
    backend.check_same_device(qkv, packing.offsets)
    name = backend.name_for(qkv)
    if packing.tokens and not backend.has_attention_kernel(name, qkv.device):
        return _in_one_sdpa_call(qkv, packing, masks.rate_of(dropout))
    rate, seed = masks.drawn(dropout, qkv.device)
    if name in (backend.REFERENCE, backend.TORCH):
        return reference(qkv, packing, rate, seed)
    return _forward(qkv.contiguous(), packing.offsets, packing.max_length, rate, seed, name)[0]


def _in_one_sdpa_call(qkv: Tensor, packing: Packing, rate: float) -> Tensor:
    """Pads for this step alone, so the layer's matrix products still skip the padding."""
    slots, key_bias = packing.grid(qkv.dtype)
    sequences, length = len(packing), key_bias.shape[-1]
    padded = qkv.new_zeros(sequences * length, *qkv.shape[1:]).index_copy_(0, slots, qkv)
    q, k, v = (part.transpose(1, 2) for part in padded.unflatten(0, (sequences, length)).unbind(2))
    with torch.autocast(qkv.device.type, enabled=False):
        context = F.scaled_dot_product_attention(q, k, v, key_bias, rate)
    return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)


def reference(qkv: Tensor, packing: Packing, rate: float, seed: Tensor | None) -> Tensor:
    tokens, _, heads, head_size = qkv.shape
    mask_rows = torch.arange(tokens * heads, device=qkv.device).view(tokens, heads).T
    contexts = []
    lengths = packing.lengths or (0,)
    with torch.autocast(qkv.device.type, enabled=False):
        for end, sequence in zip(accumulate(lengths), widened(qkv).split(lengths), strict=True):
            q, k, v = sequence.permute(1, 2, 0, 3)
            weights = torch.softmax(q @ k.mT * head_size**-0.5, dim=-1)
            weights = masks.reference(weights, rate, seed, mask_rows[:, end - len(sequence) : end])
            contexts.append((weights @ v).transpose(0, 1))
    return torch.cat(contexts).to(qkv.dtype)


def _allocate(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, _parts, heads, head_size = qkv.shape
    # Each softmax's peak and 1 / total. Their log-sum-exp would lose digits when scores are large.
    stats = qkv.new_empty((tokens, heads, 2), dtype=torch.float32)
    return memory.empty(qkv, (tokens, heads, head_size)), stats


@op("attention", _allocate)
def _forward(
    qkv: Tensor, offsets: Tensor, max_length: int, rate: float, seed: Tensor | None, name: str
) -> tuple[Tensor, Tensor]:
    out, stats = _allocate(qkv)
    backend.kernels(name, "attention").forward(qkv, offsets, max_length, rate, seed, out, stats)
    return out, stats


@op("attention_backward", lambda grad, qkv, *_: torch.empty_like(qkv))
def _backward(
    grad: Tensor,
    qkv: Tensor,
    out: Tensor,
    stats: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    max_length: int,
    rate: float,
    name: str,
) -> Tensor:
    grad_qkv = memory.empty(qkv)
    backend.kernels(name, "attention").backward(
        grad, qkv, out, stats, offsets, max_length, rate, seed, grad_qkv
    )
    return grad_qkv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, offsets, max_length, rate, seed, name = inputs
    ctx.save_for_backward(qkv, *output, offsets, seed)
    ctx.options = max_length, rate, name
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Zeros for the statistics would take a launch.


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    if modes.needs_torch_gradient(grad):
        qkv, _, _, offsets, seed = ctx.saved_tensors
        packing, rate = Packing(offsets.diff().tolist()), ctx.options[1]
        grads = modes.torch_gradient(lambda x: reference(x, packing, rate, seed), [qkv], grad)
        return *grads, *[None] * 5
    return _backward(grad.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 5


_forward.set_gradient(_save, _differentiate)
