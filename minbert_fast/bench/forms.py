"""Each kernel as the encoder calls it, beside the other ways to compute the same thing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from minbert_fast import ops
from minbert_fast.bench.case import Setup
from minbert_fast.ops import _rotary
from minbert_fast.ops._activation import gate
from minbert_fast.ops._attention import in_one_sdpa_call
from minbert_fast.ops._linear import linear
from minbert_fast.ops.distances import Distances

_EPS = 1e-12
Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Form:
    function: Function
    compiled: bool = False
    needs_gpu: bool = False
    # Lays the inputs out as this form wants them. That is not timed.
    prepare: Callable[[Tensor], Tensor] = Tensor.detach


@dataclass(frozen=True)
class Kernel:
    """`inputs` have the dtypes that autocast gives: fp32 for parameters and the residual."""

    inputs: Sequence[tuple[Sequence[int], torch.dtype]]
    output_bytes: int
    ours: Form
    peers: dict[str, Form]
    flops: float = 0.0  # Of the forward pass.
    unread_bytes: int = 0  # Of its inputs.

    def draw_inputs(self, device: torch.device) -> list[Tensor]:
        rng = torch.Generator(device).manual_seed(0)
        return [
            torch.randn(s, generator=rng, device=device, dtype=dtype) for s, dtype in self.inputs
        ]


def attention(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    config, packing = setup.model_config(), ops.Packing(lengths, setup.device)
    heads, longest, offsets = config.num_attention_heads, max(lengths), packing.offsets.int()
    head_size = config.hidden_size // heads
    is_real = torch.arange(longest, device=setup.device) < offsets.diff()[:, None, None, None]
    mask = None if min(lengths) == longest else is_real

    def pad(qkv: Tensor) -> Tensor:
        return pad_sequence(list(qkv.split(lengths)), batch_first=True)

    def eager(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * head_size**-0.5
        scores = scores if mask is None else scores.where(mask, -torch.inf)
        return (F.dropout(scores.softmax(-1), rate) @ v).transpose(1, 2)

    def sdpa(qkv: Tensor, mask: Tensor | None = mask) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask, rate).transpose(1, 2)

    def one_by_one(qkv: Tensor) -> Tensor:
        return torch.cat([sdpa(each, None) for each in qkv[None].split(lengths, 1)], 1).squeeze(0)

    def varlen(qkv: Tensor) -> Tensor:
        function = _imported("torch.nn.attention.varlen", "varlen_attn")
        return function(*qkv.unbind(1), offsets, offsets, longest, longest)

    def flash(qkv: Tensor) -> Tensor:
        function = _imported("flash_attn", "flash_attn_varlen_qkvpacked_func")
        return function(qkv, offsets, longest, dropout_p=rate)

    return Kernel(
        [((packing.tokens, 3, heads, head_size), setup.dtype)],
        packing.tokens * config.hidden_size * setup.dtype.itemsize,
        Form(partial(ops.attention, packing=packing, dropout=rate)),
        {
            **_torch_forms(eager, prepare=pad),
            "SDPA": Form(sdpa, prepare=pad),
            "SDPA, sequence by sequence": Form(one_by_one),
            "torch varlen (it has no dropout)": Form(varlen, needs_gpu=True),
            "flash-attn": Form(flash, needs_gpu=True),
        },
        flops=4 * config.hidden_size * sum(length**2 for length in lengths),
    )


def attention_by_distance(
    setup: Setup, lengths: list[int], rate: float, window: int | None = None
) -> Kernel:
    """With ModernBERT's window, or else with a bias, as MPNet has."""
    config, packing = setup.model_config(), ops.Packing(lengths, setup.device)
    heads = config.num_attention_heads
    inputs: list[tuple[Sequence[int], torch.dtype]]
    inputs = [((packing.tokens, 3, heads, config.hidden_size // heads), setup.dtype)]
    if window is None:
        inputs.append(((heads, 2 * max(lengths) - 1), torch.float32))

    def ours(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.attention(qkv, packing, dropout=rate, window=window, bias=bias)

    def sdpa(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        return in_one_sdpa_call(qkv, packing, rate, Distances(window, bias))

    output_bytes = packing.tokens * config.hidden_size * setup.dtype.itemsize
    return Kernel(inputs, output_bytes, Form(ours), {"SDPA, with the padding timed": Form(sdpa)})


def rotary(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    config, rng = setup.model_config(), torch.Generator().manual_seed(0)
    heads = config.num_attention_heads
    shape = sum(lengths), 3, heads, config.hidden_size // heads
    angles = torch.randn(shape[0], shape[3] // 2, generator=rng).to(setup.device)
    turns = {"cosines": angles.cos(), "sines": angles.sin()}
    return Kernel(
        [(shape, setup.dtype)],
        prod(shape) * setup.dtype.itemsize,
        Form(partial(_rotary.rotary, **turns)),
        _torch_forms(partial(_rotary.reference, **turns)),
    )


def gated_gelu(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    def eager(x: Tensor) -> Tensor:
        a, b = x.chunk(2, 1)
        return F.dropout(F.gelu(a) * b, rate)

    shape = sum(lengths), setup.model_config().intermediate_size
    return Kernel(
        [(shape, setup.dtype)],
        prod(shape) // 2 * setup.dtype.itemsize,
        Form(partial(gate, activation="gelu", dropout=rate)),
        _torch_forms(eager),
    )


def add_layer_norm(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    def after_sum(norm: Function) -> Function:
        return lambda x, x_bias, residual, weight, bias: norm(
            F.dropout(x + x_bias.to(x.dtype), rate) + residual, weight, bias
        )

    shape = sum(lengths), setup.model_config().hidden_size
    vector = shape[1:], torch.float32
    return Kernel(
        [(shape, setup.dtype), vector, (shape, torch.float32), vector, vector],
        prod(shape) * 4,
        Form(partial(ops.add_layer_norm, eps=_EPS, dropout=rate)),
        _norm_forms(after_sum),
    )


def layer_norm(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    shape = sum(lengths), setup.model_config().hidden_size
    return Kernel(
        [(shape, setup.dtype), *[(shape[1:], setup.dtype)] * 2],
        prod(shape) * setup.dtype.itemsize,
        Form(partial(ops.layer_norm, eps=_EPS)),
        _norm_forms(lambda norm: norm),
    )


def bias_gelu(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    shape = sum(lengths), setup.model_config().intermediate_size
    return Kernel(
        [(shape, setup.dtype), (shape[1:], torch.float32)],
        prod(shape) * setup.dtype.itemsize,
        Form(ops.bias_gelu),
        _torch_forms(lambda x, bias: F.gelu(x + bias.to(x.dtype))),
    )


def embedding_layer_norm(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    config, rng = setup.model_config(), torch.Generator().manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in lengths])
    words = torch.randint(config.vocab_size, positions.shape, generator=rng)
    ids = [each.to(setup.device) for each in (words, torch.zeros_like(words), positions)]
    entries = config.vocab_size, config.type_vocab_size, config.max_position_embeddings
    width = config.hidden_size

    def ours(*inputs: Tensor) -> Tensor:
        return ops.embedding_layer_norm(ids, inputs[:3], *inputs[3:], eps=_EPS, dropout=rate)

    def eager(*inputs: Tensor) -> Tensor:
        word, kind, position = map(F.embedding, ids, inputs[:3])
        return F.dropout(_torch_norm(word + kind + position, *inputs[3:]), rate)

    shapes = [*((count, width) for count in entries), (width,), (width,)]
    return Kernel(
        [(shape, torch.float32) for shape in shapes],
        len(words) * width * 4,
        Form(ours),
        _torch_forms(eager),
        unread_bytes=4 * width * (sum(entries) - sum(len(each.unique()) for each in ids)),
    )


def product(setup: Setup, lengths: list[int], rate: float) -> Kernel:
    """The feed-forward block's first."""
    config = setup.model_config()
    tokens, inner, outer = sum(lengths), config.hidden_size, config.intermediate_size
    peers = {"torch eager": Form(setup.autocast()(F.linear))}
    if setup.dtype != torch.float32:
        peers["torch, weights cast beforehand"] = Form(F.linear, prepare=Tensor.bfloat16)
    return Kernel(
        [((tokens, inner), setup.dtype), ((outer, inner), torch.float32)],
        tokens * outer * setup.dtype.itemsize,
        Form(setup.autocast()(lambda x, weight: linear(x, [weight]))),
        peers,
        flops=2 * tokens * inner * outer,
    )


KERNELS: dict[str, Callable[[Setup, list[int], float], Kernel]] = {
    "attention": attention,
    "attention with a window": partial(attention_by_distance, window=64),
    "attention with a bias": attention_by_distance,
    "rotary positions": rotary,
    "gated GELU": gated_gelu,
    "dropout + add + LayerNorm": add_layer_norm,
    "bias + GELU": bias_gelu,
    "LayerNorm": layer_norm,
    "embeddings": embedding_layer_norm,
    "linear": product,
}


def active_kernels(setup: Setup) -> dict[str, Callable[[Setup, list[int], float], Kernel]]:
    """Where the products are torch's own, there is nothing to compare."""
    return {name: f for name, f in KERNELS.items() if f is not product or setup.own_unit()}


def _torch_forms(eager: Function, **options: Any) -> dict[str, Form]:
    return {
        "torch eager": Form(eager, **options),
        "torch.compile": Form(eager, compiled=True, **options),
    }


def _norm_forms(around: Callable[[Function], Function]) -> dict[str, Form]:
    def apex(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        function = _imported("apex.normalization.fused_layer_norm", "fused_layer_norm_affine")
        return function(x, weight, bias, weight.shape, _EPS)

    def liger(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        function = _imported("liger_kernel.ops.layer_norm", "LigerLayerNormFunction")
        return function.apply(x, weight, bias, _EPS)

    return {
        **_torch_forms(around(_torch_norm)),
        "Apex": Form(around(apex), needs_gpu=True),
        "Liger": Form(around(liger), needs_gpu=True),
    }


def _torch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, _EPS)


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)
