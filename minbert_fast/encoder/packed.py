"""BERT's forward pass over packed tokens. It reads the weights of transformers' module tree."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops._linear import linear


@dataclass(frozen=True)
class PackedTokens:
    """Sequences laid end to end. Each tensor is [tokens]."""

    ids: Tensor
    types: Tensor
    positions: Tensor
    packing: ops.Packing

    def to(self, device: torch.device) -> "PackedTokens":
        tensors = (x.to(device, non_blocking=True) for x in (self.ids, self.types, self.positions))
        ids, types, positions = tensors
        return PackedTokens(ids, types, positions, self.packing.to(device))


def encode(bert: Any, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """The last hidden states, [tokens, hidden]; or only those of `rows`, which is less work."""
    x = embed(bert.embeddings, tokens)
    *early_layers, last_layer = bert.encoder.layer
    for layer in early_layers:
        x = run_layer(layer, x, tokens.packing)
    return run_layer(last_layer, x, tokens.packing, rows)


def embed(embeddings: Any, tokens: PackedTokens, words: Tensor | None = None) -> Tensor:
    """`words` stands in for the word table."""
    word, position = embeddings.word_embeddings, embeddings.position_embeddings
    table, padding = (word.weight, word.padding_idx) if words is None else (words, None)
    norm = embeddings.LayerNorm
    return ops.embedding_layer_norm(
        (tokens.ids, tokens.types, tokens.positions),
        (table, embeddings.token_type_embeddings.weight, position.weight),
        norm.weight,
        norm.bias,
        eps=norm.eps,
        dropout=_rate(embeddings.dropout),
        padding_idx=(padding, None, position.padding_idx),
    )


def run_layer(layer: Any, x: Tensor, packing: ops.Packing, rows: Tensor | None = None) -> Tensor:
    if layer.training and layer.gradient_checkpointing and torch.is_grad_enabled():
        # Behind frozen embeddings, a re-entrant checkpoint would give the layer no gradients.
        x = x if x.requires_grad else x.detach().requires_grad_()
        return layer._gradient_checkpointing_func(_block, layer, x, packing, rows)
    return _block(layer, x, packing, rows)


def unsupported_reason(config: Any) -> str | None:
    """Why this forward pass would not be the model's, if it would not."""
    if config.is_decoder:
        return "the model is a decoder"
    if config.hidden_act != "gelu":
        return f"its activation is {config.hidden_act}, not gelu"
    if config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
        return f"its head size is above {MAX_HEAD_SIZE}"
    if config.num_hidden_layers < 1:
        return "it has no layers"
    return None


def _block(layer: Any, x: Tensor, packing: ops.Packing, rows: Tensor | None) -> Tensor:
    """One post-norm block. x: [tokens, hidden]. With `rows`, only those are computed."""
    attention, expand = layer.attention.self, layer.intermediate.dense
    qkv = _project_qkv(attention, x)
    context = ops.attention(qkv, packing, dropout=_rate(attention.dropout)).flatten(1)
    if rows is not None:
        # After attention no token reads another, and three quarters of the block's work remains.
        context, x = context.index_select(0, rows), x.index_select(0, rows)
    x = _add_and_norm(layer.attention.output, context, residual=x)
    hidden = ops.bias_gelu(linear(x, [expand.weight]), expand.bias)
    return _add_and_norm(layer.output, hidden, residual=x)


def _project_qkv(attention: Any, x: Tensor) -> Tensor:
    parts = attention.query, attention.key, attention.value
    qkv = linear(x, [part.weight for part in parts], [part.bias for part in parts])
    return qkv.unflatten(1, (3, attention.num_attention_heads, -1))


def _add_and_norm(output: Any, x: Tensor, residual: Tensor) -> Tensor:
    dense, norm = output.dense, output.LayerNorm
    return ops.add_layer_norm(
        linear(x, [dense.weight]),
        dense.bias,
        residual,
        norm.weight,
        norm.bias,
        eps=norm.eps,
        dropout=_rate(output.dropout),
    )


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
