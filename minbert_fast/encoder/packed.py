"""An encoder's forward pass over packed tokens. It reads the weights of transformers' modules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.errors import warn_fallback
from minbert_fast.families.family import Family
from minbert_fast.families.views import Branch, Embeddings, Encoder, Layer
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops._linear import feed_forward, linear


class _Lookup(NamedTuple):
    ids: Tensor
    table: Tensor
    padding_idx: int | None = None


@dataclass(frozen=True)
class PackedTokens:
    """Sequences laid end to end. Any onlookers follow them, in each tensor's one axis."""

    ids: Tensor
    types: Tensor
    positions: Tensor
    packing: ops.Packing
    onlookers: Onlookers | None = None

    def to(self, device: torch.device) -> "PackedTokens":
        tensors = (x.to(device, non_blocking=True) for x in (self.ids, self.types, self.positions))
        ids, types, positions = tensors
        return replace(
            self, ids=ids, types=types, positions=positions, packing=self.packing.to(device)
        )


def encode(encoder: Encoder, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """The last hidden states, [tokens, hidden]; or only those of `rows`, which is less work."""
    x = embed(encoder.embeddings, tokens)
    *early_layers, last_layer = encoder.layers
    for layer in early_layers:
        x = run_layer(layer, x, tokens)
    return finish(encoder, run_layer(last_layer, x, tokens, rows))


def embed(embeddings: Embeddings, tokens: PackedTokens, words: Tensor | None = None) -> Tensor:
    """`words` stands in for the word table."""
    word = _lookup(embeddings.words, tokens.ids) if words is None else _Lookup(tokens.ids, words)
    position = _lookup(embeddings.positions, tokens.positions)
    if embeddings.types is None:
        kind = _Lookup(tokens.types, torch.zeros_like(embeddings.positions.weight[:1]))
    else:
        kind = _lookup(embeddings.types, tokens.types)
    lookups = word, kind, position
    return ops.embedding_layer_norm(
        [each.ids for each in lookups],
        [each.table for each in lookups],
        embeddings.norm.weight,
        embeddings.norm.bias,
        eps=embeddings.norm.eps,
        dropout=_rate(embeddings.dropout),
        padding_idx=[each.padding_idx for each in lookups],
    )


def run_layer(layer: Layer, x: Tensor, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """x: [tokens, hidden]. With `rows`, only those are computed."""
    block, module = _pre_norm_block if layer.is_pre_norm else _post_norm_block, layer.module
    if module.training and module.gradient_checkpointing and torch.is_grad_enabled():
        # Behind frozen embeddings, a re-entrant checkpoint would give the layer no gradients.
        x = x if x.requires_grad else x.detach().requires_grad_()
        return module._gradient_checkpointing_func(block, layer, x, tokens, rows)
    return block(layer, x, tokens, rows)


def finish(encoder: Encoder, x: Tensor) -> Tensor:
    """From the last layer's output to the last hidden states."""
    return x if encoder.final_norm is None else _norm(encoder.final_norm, x)


def unsupported_reason(family: Family, config: Any) -> str | None:
    """Why this forward pass would not be the model's, if it would not."""
    if getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
        return "the model is a decoder"
    if (activation := getattr(config, family.activation_key)) != "gelu":
        return f"its activation is {activation}, not gelu"
    if config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
        return f"its head size is above {MAX_HEAD_SIZE}"
    if config.num_hidden_layers < 1:
        return "it has no layers"
    return None


def _lookup(table: nn.Embedding, ids: Tensor) -> _Lookup:
    if not (table.sparse and torch.is_grad_enabled()):
        return _Lookup(ids, table.weight, table.padding_idx)
    # The kernel gets a table of the rows in use, and torch makes their gradient a sparse one.
    used, slots = ids.unique(return_inverse=True)
    return _Lookup(slots, F.embedding(used, table.weight, table.padding_idx, sparse=True))


def _post_norm_block(layer: Layer, x: Tensor, tokens: PackedTokens, rows: Tensor | None) -> Tensor:
    first, second = layer.attention_branch, layer.feed_forward_branch
    context, x = _only(rows, _attend(layer, x, tokens), x)
    x = _add_and_norm(first, *_product_and_bias(layer, first.dense, context), residual=x)
    return _add_and_norm(second, *_feed_forward(layer, x), residual=x)


def _pre_norm_block(layer: Layer, x: Tensor, tokens: PackedTokens, rows: Tensor | None) -> Tensor:
    first, second = layer.attention_branch, layer.feed_forward_branch
    context, x = _only(rows, _attend(layer, _norm(first.norm, x), tokens), x)
    x = _add(first, *_product_and_bias(layer, first.dense, context), residual=x)
    return _add(second, *_feed_forward(layer, _norm(second.norm, x)), residual=x)


def _only(rows: Tensor | None, context: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """After attention no token reads another, and three quarters of the block's work remains."""
    if rows is None:
        return context, x
    return context.index_select(0, rows), x.index_select(0, rows)


def _attend(layer: Layer, x: Tensor, tokens: PackedTokens) -> Tensor:
    attention, qkv = layer.attention, _project(layer, layer.query_key_value, x)
    qkv = qkv.unflatten(1, (3, -1, attention.attention_head_size))  # Heads may have been pruned.
    rate = attention.dropout.p if attention.training else 0.0
    if tokens.onlookers is None:
        return ops.attention(qkv, tokens.packing, dropout=rate).flatten(1)
    context = ops.attention(qkv[: tokens.packing.tokens], tokens.packing, dropout=rate)
    return torch.cat([context, tokens.onlookers.attend(qkv, rate)]).flatten(1)


def _project(layer: Layer, parts: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The parts' outputs side by side."""
    plain = [part for part in parts if isinstance(part, nn.Linear)]
    if len(plain) == len(parts):
        return linear(x, [p.weight for p in plain], [p.bias for p in plain], layer.is_int8)
    outputs = [_project(layer, [p], x) if p in plain else _adapted(layer, p, x) for p in parts]
    return torch.cat(outputs, 1)


def _product_and_bias(layer: Layer, dense: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum is dense's output. The next kernel adds them."""
    if isinstance(dense, nn.Linear):
        return linear(x, [dense.weight], int8=layer.is_int8), dense.bias
    return _adapted(layer, dense, x), torch.zeros_like(dense.bias)


def _feed_forward(layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """As `_product_and_bias`."""
    first, second = layer.expansion, layer.feed_forward_branch.dense
    if isinstance(first, nn.Linear) and isinstance(second, nn.Linear):
        return feed_forward(x, first.weight, first.bias, second.weight, layer.is_int8), second.bias
    return _product_and_bias(layer, second, ops.bias_gelu(*_product_and_bias(layer, first, x)))


def _adapted(layer: Layer, lora: Any, x: Tensor) -> Tensor:
    """A part that is not an `nn.Linear` is LoRA's wrapper of one, and is called."""
    if not layer.is_int8:
        return lora(x)
    warn_fallback("the linear layers that LoRA wraps multiply in floating point, and not in int8")
    return lora(x.to(lora.weight.dtype))


def _add_and_norm(branch: Branch, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    norm, rate = branch.norm, _rate(branch.dropout)
    return ops.add_layer_norm(x, bias, residual, norm.weight, norm.bias, eps=norm.eps, dropout=rate)


def _add(branch: Branch, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return residual + F.dropout(x + bias, _rate(branch.dropout))


def _norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps=norm.eps)


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
