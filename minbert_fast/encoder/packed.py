"""An encoder's forward pass over packed tokens. It reads the weights of transformers' modules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.families.family import Family
from minbert_fast.families.views import Branch, Embeddings, Encoder, Layer
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops._linear import linear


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
    word, position, norm = embeddings.words, embeddings.positions, embeddings.norm
    table, padding = (word.weight, word.padding_idx) if words is None else (words, None)
    types = embeddings.types.weight if embeddings.types else torch.zeros_like(position.weight[:1])
    return ops.embedding_layer_norm(
        (tokens.ids, tokens.types, tokens.positions),
        (table, types, position.weight),
        norm.weight,
        norm.bias,
        eps=norm.eps,
        dropout=_rate(embeddings.dropout),
        padding_idx=(padding, None, position.padding_idx),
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


def _post_norm_block(layer: Layer, x: Tensor, tokens: PackedTokens, rows: Tensor | None) -> Tensor:
    context, x = _only(rows, _attend(layer, x, tokens), x)
    x = _add_and_norm(layer.attention_branch, context, residual=x)
    hidden = ops.bias_gelu(*_product_and_bias(layer.expansion, x))
    return _add_and_norm(layer.feed_forward_branch, hidden, residual=x)


def _pre_norm_block(layer: Layer, x: Tensor, tokens: PackedTokens, rows: Tensor | None) -> Tensor:
    first, second = layer.attention_branch, layer.feed_forward_branch
    context, x = _only(rows, _attend(layer, _norm(first.norm, x), tokens), x)
    x = _add(first, context, residual=x)
    hidden = ops.bias_gelu(*_product_and_bias(layer.expansion, _norm(second.norm, x)))
    return _add(second, hidden, residual=x)


def _only(rows: Tensor | None, context: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """After attention no token reads another, and three quarters of the block's work remains."""
    if rows is None:
        return context, x
    return context.index_select(0, rows), x.index_select(0, rows)


def _attend(layer: Layer, x: Tensor, tokens: PackedTokens) -> Tensor:
    attention, qkv = layer.attention, _project(layer.query_key_value, x)
    qkv = qkv.unflatten(1, (3, -1, attention.attention_head_size))  # Heads may have been pruned.
    rate = attention.dropout.p if attention.training else 0.0
    if tokens.onlookers is None:
        return ops.attention(qkv, tokens.packing, dropout=rate).flatten(1)
    context = ops.attention(qkv[: tokens.packing.tokens], tokens.packing, dropout=rate)
    return torch.cat([context, tokens.onlookers.attend(qkv, rate)]).flatten(1)


def _project(parts: Sequence[nn.Module], x: Tensor) -> Tensor:
    """The layers' outputs side by side. One that is not an `nn.Linear` is LoRA's, and is called."""
    plain = [part for part in parts if isinstance(part, nn.Linear)]
    if len(plain) == len(parts):
        return linear(x, [part.weight for part in plain], [part.bias for part in plain])
    return torch.cat([_project([p], x) if isinstance(p, nn.Linear) else p(x) for p in parts], 1)


def _product_and_bias(dense: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum is the layer's output. The next kernel adds them."""
    if isinstance(dense, nn.Linear):
        return linear(x, [dense.weight]), dense.bias
    return dense(x), torch.zeros_like(dense.bias)


def _add_and_norm(branch: Branch, x: Tensor, residual: Tensor) -> Tensor:
    return ops.add_layer_norm(
        *_product_and_bias(branch.dense, x),
        residual,
        branch.norm.weight,
        branch.norm.bias,
        eps=branch.norm.eps,
        dropout=_rate(branch.dropout),
    )


def _add(branch: Branch, x: Tensor, residual: Tensor) -> Tensor:
    return residual + F.dropout(_project([branch.dense], x), _rate(branch.dropout))


def _norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps=norm.eps)


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
