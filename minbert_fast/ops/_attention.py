"""Self-attention within each sequence of a packed batch."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes
from minbert_fast.ops import dropout as masks
from minbert_fast.ops.distances import Distances
from minbert_fast.ops.packing import Packing
from minbert_fast.ops.registration import op
from minbert_fast.ops.rows import widened

MAX_HEAD_SIZE = 128


def attention(
    qkv: Tensor,
    packing: Packing,
    *,
    dropout: float | masks.Drawn = 0.0,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """dropout(softmax(q k^T / sqrt(head_size) + bias)) v, for each sequence and head.

    qkv: [tokens, 3, heads, head_size]. Returns [tokens, heads, head_size].

    With `window`, a query sees only the keys that are at most so far away. `bias` is
    [heads, 2 n - 1], where no sequence is longer than n: query i's score for key j gains column
    n - 1 + i - j.
    """
    _check(qkv, packing, window, bias)
    name = backend.name_for(qkv) if bias is None else backend.name_for(qkv, bias)
    if window is not None and window + 1 >= packing.max_length:
        window = None
    distances = Distances(window, None if bias is None else widened(bias).contiguous())
    if packing.tokens and not backend.has_attention_kernel(name, qkv.device):
        return in_one_sdpa_call(qkv, packing, masks.rate_of(dropout), distances)
    rate, seed = masks.drawn(dropout, qkv.device)
    if name in (backend.REFERENCE, backend.TORCH):
        return reference(qkv, packing, rate, seed, distances)
    batch = packing.offsets, packing.max_length
    return _forward(qkv.contiguous(), *batch, rate, seed, name, *distances)[0]


def _check(qkv: Tensor, packing: Packing, window: int | None, bias: Tensor | None) -> None:
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, head_size]; got {list(qkv.shape)}")
    if not 0 < qkv.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"the head size must be from 1 to {MAX_HEAD_SIZE}; got {qkv.shape[3]}")
    if packing.tokens != qkv.shape[0]:
        raise ValueError(f"the packing has {packing.tokens} tokens, but qkv has {qkv.shape[0]}")
    backend.check_same_device(qkv, packing.offsets)
    if window is not None and window < 0:
        raise ValueError(f"the window cannot be negative; got {window}")
    if bias is None:
        return
    heads, span = qkv.shape[2], 2 * packing.max_length - 1
    if bias.dim() != 2 or bias.shape[0] != heads or bias.shape[1] < span or bias.shape[1] % 2 == 0:
        raise ValueError(
            f"bias must be [{heads}, an odd number from {span} up]; got {list(bias.shape)}"
        )


def in_one_sdpa_call(qkv: Tensor, packing: Packing, rate: float, distances: Distances) -> Tensor:
    """Pads for this step alone, so the layer's matrix products still skip the padding."""
    slots, terms = packing.grid(qkv.dtype)
    sequences, length = len(packing), terms.shape[-1]
    if distances.matter:
        places = torch.arange(length, device=qkv.device)
        # Each query sees itself, or a padded one could be left with no key in its window.
        terms = terms.masked_fill(places[:, None] == places, 0)
        terms = terms + distances.terms(places, places).to(qkv.dtype)
    padded = qkv.new_zeros(sequences * length, *qkv.shape[1:]).index_copy_(0, slots, qkv)
    q, k, v = (part.transpose(1, 2) for part in padded.unflatten(0, (sequences, length)).unbind(2))
    with torch.autocast(qkv.device.type, enabled=False):
        context = F.scaled_dot_product_attention(q, k, v, terms, rate)
    return context.transpose(1, 2).flatten(0, 1).index_select(0, slots)


def reference(
    qkv: Tensor, packing: Packing, rate: float, seed: Tensor | None, distances: Distances
) -> Tensor:
    tokens, _, heads, head_size = qkv.shape
    mask_rows = torch.arange(tokens * heads, device=qkv.device).view(tokens, heads).T
    contexts = []
    lengths = packing.lengths or (0,)
    with torch.autocast(qkv.device.type, enabled=False):
        for end, sequence in zip(accumulate(lengths), widened(qkv).split(lengths), strict=True):
            q, k, v = sequence.permute(1, 2, 0, 3)
            scores = q @ k.mT * head_size**-0.5
            if distances.matter:
                places = torch.arange(len(sequence), device=qkv.device)
                scores = scores + distances.terms(places, places).to(scores.dtype)
            weights = torch.softmax(scores, dim=-1)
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
    qkv: Tensor,
    offsets: Tensor,
    max_length: int,
    rate: float,
    seed: Tensor | None,
    name: str,
    window: int | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, stats = _allocate(qkv)
    backend.kernels(name, "attention").forward(
        qkv, offsets, max_length, rate, seed, Distances(window, bias), out, stats
    )
    return out, stats


def _allocate_grads(_: Tensor, qkv: Tensor, bias: Tensor | None, *__: Any) -> tuple[Tensor, Tensor]:
    # An op cannot return None, so an absent bias's gradient is empty.
    return memory.empty(qkv), qkv.new_empty(0) if bias is None else torch.empty_like(bias)


@op("attention_backward", _allocate_grads)
def _backward(
    grad: Tensor,
    qkv: Tensor,
    bias: Tensor | None,
    out: Tensor,
    stats: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    max_length: int,
    rate: float,
    name: str,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    grads = _allocate_grads(grad, qkv, bias)
    backend.kernels(name, "attention").backward(
        grad, qkv, out, stats, offsets, max_length, rate, seed, Distances(window, bias), *grads
    )
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, offsets, max_length, rate, seed, name, window, bias = inputs
    ctx.save_for_backward(qkv, bias, *output, offsets, seed)
    ctx.options = max_length, rate, name, window
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Zeros for the statistics would take a launch.


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    qkv, bias, _out, _stats, offsets, seed = saved = ctx.saved_tensors
    if modes.needs_torch_gradient(grad):
        packing, (_longest, rate, _name, window) = Packing(offsets.diff().tolist()), ctx.options
        grads = modes.torch_gradient(
            lambda x, *own_bias: reference(x, packing, rate, seed, Distances(window, *own_bias)),
            [qkv] if bias is None else [qkv, bias],
            grad,
        )
    else:
        grads = _backward(grad.contiguous(), *saved, *ctx.options)
    return grads[0], *[None] * 6, None if bias is None else grads[1]


_forward.set_gradient(_save, _differentiate)
