"""An encoder's forward pass over packed tokens. It reads the weights of transformers' modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder import dense, embedding
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.families.views import Attention, Branch, Encoder, Holder, Layer, rate_of
from minbert_fast.ops._layer_norm import add_layer_norm_with_copy
from minbert_fast.ops._residual import add_to_residual
from minbert_fast.ops._rotary import rotary
from minbert_fast.ops.distances import Distances
from minbert_fast.ops.dropout import Drawn, draw_together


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
    gate: Drawn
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


class _Batch(NamedTuple):
    """What every layer's attention knows of the tokens."""

    tokens: PackedTokens
    turns: dict[str, tuple[Tensor, Tensor]]  # The cosines and sines of each rotation.
    bias: Tensor | None


class _Pass(NamedTuple):
    """One layer's part in a call."""

    layer: Layer
    dropouts: _Dropouts
    rows: Tensor | None = None  # Only these are wanted.
    final_norm: nn.LayerNorm | None = None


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
    first, *rest = draw_together([rate_of(encoder.embeddings.dropout), *rates], tokens.ids.device)
    lowest, *holders = encoder.holders or [None] * (1 + len(encoder.layers))
    begin = partial(_begin, encoder, tokens, words, first)
    states, bias = begin() if lowest is None else lowest(function=begin)
    turns = {
        name: embedding.cosines_and_sines(rotation, tokens.positions)
        for name, rotation in (encoder.rotations or {}).items()
    }
    x, batch = _Stream(states), _Batch(tokens, turns, bias)
    for index, (layer, holder) in enumerate(zip(encoder.layers, holders, strict=True)):
        if before_layer is not None:
            x = _Stream(before_layer(x.states))
        dropouts = _Dropouts(*rest[4 * index : 4 * index + 4])
        ending = (rows, encoder.final_norm) if index == len(holders) - 1 else (None, None)
        x = _run_layer(_Pass(layer, dropouts, *ending), holder, x, batch)
    return x.states


def _begin(
    encoder: Encoder, tokens: PackedTokens, words: Tensor | None, dropout: Drawn
) -> tuple[Tensor, Tensor | None]:
    """The first states, and attention's bias."""
    columns = tokens.ids, tokens.types, tokens.positions
    states = embedding.embed(encoder.embeddings, *columns, words, dropout)
    if encoder.relative_bias is None:
        return states, None
    longest = tokens.packing.max_length if tokens.onlookers is None else tokens.onlookers.width
    return states, embedding.bias_by_distance(encoder.relative_bias, max(longest, 1))


def _run_layer(own: _Pass, holder: Holder | None, x: _Stream, batch: _Batch) -> _Stream:
    block = _pre_norm_block if own.layer.is_pre_norm else _post_norm_block
    module = own.layer.module
    recomputes = module.training and own.layer.recomputes and torch.is_grad_enabled()
    if holder is None and not recomputes:
        return block(own, x, batch)

    def on_states(states: Tensor) -> Tensor:
        return block(own, _Stream(states), batch).states

    run, states = on_states, x.states
    if recomputes:
        # Behind frozen embeddings, a re-entrant checkpoint would give the layer no gradients.
        states = states if states.requires_grad else states.detach().requires_grad_()
        run = partial(module._gradient_checkpointing_func, on_states)
    return _Stream(run(states) if holder is None else holder(states, function=run))


def _post_norm_block(own: _Pass, x: _Stream, batch: _Batch) -> _Stream:
    layer, dropouts, maps = own.layer, own.dropouts, dense.of(own.layer, x.states)
    first, second = layer.attention_branch, layer.feed_forward_branch
    qkv = maps.query_key_value(x.for_products)
    context = _attend(layer.attention, qkv, batch, dropouts.attention)
    context, residual = _only(own.rows, context, x.states)
    x = _add_and_norm(first, *maps.attention_output(context), residual, dropouts.first_branch)
    hidden = maps.feed_forward(x.for_products, dropouts.gate)
    return _add_and_norm(second, *hidden, x.states, dropouts.second_branch)


def _pre_norm_block(own: _Pass, stream: _Stream, batch: _Batch) -> _Stream:
    x, layer, dropouts = stream.states, own.layer, own.dropouts
    first, second, maps = layer.attention_branch, layer.feed_forward_branch, dense.of(layer, x)
    qkv = maps.query_key_value(_normed(first.norm, x))
    context, x = _only(own.rows, _attend(layer.attention, qkv, batch, dropouts.attention), x)
    x = _add(*maps.attention_output(context), x, dropouts.first_branch)
    hidden = maps.feed_forward(_normed(second.norm, x), dropouts.gate)
    x = _add(*hidden, x, dropouts.second_branch)
    return _Stream(dense.computed(_normed(own.final_norm, x)))


def _only(rows: Tensor | None, context: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """After attention no token reads another, and three quarters of the block's work remains."""
    if rows is None:
        return context, x
    return context.index_select(0, rows), x.index_select(0, rows)


def _attend(attention: Attention, qkv: Tensor, batch: _Batch, dropout: Drawn) -> Tensor:
    qkv = qkv.unflatten(1, (3, -1, attention.head_size))  # Heads may have been pruned.
    if attention.rotation is not None:
        qkv = rotary(qkv, *batch.turns[attention.rotation])
    packing, onlookers = batch.tokens.packing, batch.tokens.onlookers
    real = qkv if onlookers is None else qkv[: packing.tokens]
    window, bias = attention.window, batch.bias
    context = ops.attention(real, packing, dropout=dropout, window=window, bias=bias)
    if onlookers is not None:
        context = torch.cat([context, onlookers.attend(qkv, dropout.rate, Distances(window, bias))])
    return context.flatten(1)


def _add_and_norm(
    branch: Branch, x: Tensor, bias: Tensor | None, residual: Tensor, dropout: Drawn
) -> _Stream:
    norm = branch.norm
    assert norm is not None and bias is not None
    tensors = x, bias, residual, norm.weight, norm.bias
    return _Stream(*add_layer_norm_with_copy(*tensors, eps=norm.eps, dropout=dropout))


def _add(x: Tensor, bias: Tensor | None, residual: Tensor, dropout: Drawn) -> Tensor:
    return add_to_residual(residual, F.dropout(x if bias is None else x + bias, dropout.rate))


def _normed(norm: nn.LayerNorm | None, x: Tensor) -> dense.Input:
    if norm is None:
        return x
    if norm.bias is None:
        return dense.Deferred(partial(ops.layer_norm, bias=None, eps=norm.eps), (x, norm.weight))
    return dense.Deferred(partial(ops.layer_norm, eps=norm.eps), (x, norm.weight, norm.bias))


def _rates(layer: Layer) -> list[float]:
    """In the order of `_Dropouts`."""
    others = layer.attention_branch.dropout, layer.gate_dropout, layer.feed_forward_branch.dropout
    return [layer.attention.rate, *map(rate_of, others)]
