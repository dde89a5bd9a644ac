"""An encoder's forward pass over packed tokens. It reads the weights of transformers' modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder import dense
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.families.family import Family
from minbert_fast.families.views import Branch, Embeddings, Encoder, Holder, Layer
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops._layer_norm import add_layer_norm_with_copy
from minbert_fast.ops.dropout import Drawn, draw_together


class _Lookup(NamedTuple):
    ids: Tensor
    table: Tensor
    padding_idx: int | None = None


class _Stream(NamedTuple):
    """The residual stream, [tokens, hidden]. A kernel may also have written it in 16 bits."""

    states: Tensor
    copy: Tensor | None = None

    @property
    def for_products(self) -> Tensor:
        return self.states if self.copy is None else self.copy


class _Dropouts(NamedTuple):
    attention: Drawn
    first_branch: Drawn
    second_branch: Drawn


@dataclass(frozen=True)
class PackedTokens:
    """Sequences laid end to end. Any onlookers follow them, in each tensor's one axis."""

    ids: Tensor
    types: Tensor
    positions: Tensor
    packing: ops.Packing
    onlookers: Onlookers | None = None

    def to(self, device: torch.device) -> "PackedTokens":
        columns = torch.stack([self.ids, self.types, self.positions])
        ids, types, positions = columns.to(device, non_blocking=True)
        return replace(
            self, ids=ids, types=types, positions=positions, packing=self.packing.to(device)
        )


def encode(
    encoder: Encoder,
    tokens: PackedTokens,
    rows: Tensor | None = None,
    words: Tensor | None = None,
    before_layer: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The last hidden states, [tokens, hidden]; or only those of `rows`, which is less work.

    `words` stands in for the word table. Each layer's input passes through `before_layer`.
    """
    rates = [rate for layer in encoder.layers for rate in _rates(layer)]
    first, *rest = draw_together([_rate(encoder.embeddings.dropout), *rates], tokens.ids.device)
    embeddings, *layers = encoder.holders or [None] * (1 + len(encoder.layers))
    embed = partial(_embed, encoder.embeddings, tokens, words, first)
    x = _Stream(embed() if embeddings is None else embeddings(function=embed))
    for index, (layer, holder) in enumerate(zip(encoder.layers, layers, strict=True)):
        if before_layer is not None:
            x = _Stream(before_layer(x.states))
        dropouts = _Dropouts(*rest[3 * index : 3 * index + 3])
        only = rows if index == len(layers) - 1 else None
        x = _run_layer(layer, holder, x, tokens, only, dropouts)
    return x.states if encoder.final_norm is None else _norm(encoder.final_norm, x.states)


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


def _embed(
    embeddings: Embeddings, tokens: PackedTokens, words: Tensor | None, dropout: Drawn
) -> Tensor:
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
        dropout=dropout,
        padding_idx=[each.padding_idx for each in lookups],
    )


def _run_layer(
    layer: Layer,
    holder: Holder | None,
    x: _Stream,
    tokens: PackedTokens,
    rows: Tensor | None,
    dropouts: _Dropouts,
) -> _Stream:
    block, module = _pre_norm_block if layer.is_pre_norm else _post_norm_block, layer.module
    recomputes = module.training and module.gradient_checkpointing and torch.is_grad_enabled()
    if holder is None and not recomputes:
        return block(layer, x, tokens, rows, dropouts)

    def on_states(states: Tensor) -> Tensor:
        return block(layer, _Stream(states), tokens, rows, dropouts).states

    run, states = on_states, x.states
    if recomputes:
        # Behind frozen embeddings, a re-entrant checkpoint would give the layer no gradients.
        states = states if states.requires_grad else states.detach().requires_grad_()
        run = partial(module._gradient_checkpointing_func, on_states)
    return _Stream(run(states) if holder is None else holder(states, function=run))


def _post_norm_block(
    layer: Layer, x: _Stream, tokens: PackedTokens, rows: Tensor | None, dropouts: _Dropouts
) -> _Stream:
    first, second = layer.attention_branch, layer.feed_forward_branch
    maps = dense.of(layer, x.states)
    context = _attend(layer, maps.query_key_value(x.for_products), tokens, dropouts.attention)
    context, residual = _only(rows, context, x.states)
    x = _add_and_norm(first, *maps.attention_output(context), residual, dropouts.first_branch)
    hidden = maps.feed_forward(x.for_products)
    return _add_and_norm(second, *hidden, x.states, dropouts.second_branch)


def _pre_norm_block(
    layer: Layer, stream: _Stream, tokens: PackedTokens, rows: Tensor | None, dropouts: _Dropouts
) -> _Stream:
    first, second, x = layer.attention_branch, layer.feed_forward_branch, stream.states
    maps = dense.of(layer, x)
    context = _attend(layer, maps.query_key_value(_norm(first.norm, x)), tokens, dropouts.attention)
    context, x = _only(rows, context, x)
    x = _add(*maps.attention_output(context), x, dropouts.first_branch)
    return _Stream(_add(*maps.feed_forward(_norm(second.norm, x)), x, dropouts.second_branch))


def _only(rows: Tensor | None, context: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """After attention no token reads another, and three quarters of the block's work remains."""
    if rows is None:
        return context, x
    return context.index_select(0, rows), x.index_select(0, rows)


def _attend(layer: Layer, qkv: Tensor, tokens: PackedTokens, dropout: Drawn) -> Tensor:
    head_size = layer.attention.attention_head_size
    qkv = qkv.unflatten(1, (3, -1, head_size))  # Heads may have been pruned.
    if tokens.onlookers is None:
        return ops.attention(qkv, tokens.packing, dropout=dropout).flatten(1)
    context = ops.attention(qkv[: tokens.packing.tokens], tokens.packing, dropout=dropout)
    return torch.cat([context, tokens.onlookers.attend(qkv, dropout.rate)]).flatten(1)


def _add_and_norm(
    branch: Branch, x: Tensor, bias: Tensor, residual: Tensor, dropout: Drawn
) -> _Stream:
    norm = branch.norm
    tensors = x, bias, residual, norm.weight, norm.bias
    return _Stream(*add_layer_norm_with_copy(*tensors, eps=norm.eps, dropout=dropout))


def _add(x: Tensor, bias: Tensor, residual: Tensor, dropout: Drawn) -> Tensor:
    return residual + F.dropout(x + bias, dropout.rate)


def _norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps=norm.eps)


def _rates(layer: Layer) -> tuple[float, float, float]:
    attention = layer.attention.dropout.p if layer.attention.training else 0.0
    return (
        attention,
        _rate(layer.attention_branch.dropout),
        _rate(layer.feed_forward_branch.dropout),
    )


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
