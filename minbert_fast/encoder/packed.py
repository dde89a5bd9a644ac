"""BERT's forward pass over packed tokens. It reads the weights of transformers' module tree."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder.onlookers import Onlookers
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


def encode(bert: Any, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    """The last hidden states, [tokens, hidden]; or only those of `rows`, which is less work."""
    x = embed(bert.embeddings, tokens)
    *early_layers, last_layer = bert.encoder.layer
    for layer in early_layers:
        x = run_layer(layer, x, tokens)
    return run_layer(last_layer, x, tokens, rows)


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


def run_layer(layer: Any, x: Tensor, tokens: PackedTokens, rows: Tensor | None = None) -> Tensor:
    if layer.training and layer.gradient_checkpointing and torch.is_grad_enabled():
        # Behind frozen embeddings, a re-entrant checkpoint would give the layer no gradients.
        x = x if x.requires_grad else x.detach().requires_grad_()
        return layer._gradient_checkpointing_func(_block, layer, x, tokens, rows)
    return _block(layer, x, tokens, rows)


def unsupported_reason(config: Any) -> str | None:
    """Why this forward pass would not be the model's, if it would not."""
    if config.is_decoder or getattr(config, "is_causal", False):
        return "the model is a decoder"
    if config.hidden_act != "gelu":
        return f"its activation is {config.hidden_act}, not gelu"
    if config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
        return f"its head size is above {MAX_HEAD_SIZE}"
    if config.num_hidden_layers < 1:
        return "it has no layers"
    return None


def _block(layer: Any, x: Tensor, tokens: PackedTokens, rows: Tensor | None) -> Tensor:
    """One post-norm block. x: [tokens, hidden]. With `rows`, only those are computed."""
    context = _attend(layer.attention.self, x, tokens).flatten(1)
    if rows is not None:
        # After attention no token reads another, and three quarters of the block's work remains.
        context, x = context.index_select(0, rows), x.index_select(0, rows)
    x = _add_and_norm(layer.attention.output, context, residual=x)
    hidden = ops.bias_gelu(*_product_and_bias(layer.intermediate.dense, x))
    return _add_and_norm(layer.output, hidden, residual=x)


def _attend(attention: Any, x: Tensor, tokens: PackedTokens) -> Tensor:
    qkv = _project([attention.query, attention.key, attention.value], x)
    qkv = qkv.unflatten(1, (3, -1, attention.attention_head_size))  # Heads may have been pruned.
    rate = attention.dropout.p if attention.training else 0.0
    if tokens.onlookers is None:
        return ops.attention(qkv, tokens.packing, dropout=rate)
    context = ops.attention(qkv[: tokens.packing.tokens], tokens.packing, dropout=rate)
    return torch.cat([context, tokens.onlookers.attend(qkv, rate)])


def _project(parts: list[Any], x: Tensor) -> Tensor:
    """The layers' outputs side by side. One that is not an `nn.Linear` is LoRA's, and is called."""
    if all(isinstance(part, nn.Linear) for part in parts):
        return linear(x, [part.weight for part in parts], [part.bias for part in parts])
    return torch.cat([_project([p], x) if isinstance(p, nn.Linear) else p(x) for p in parts], 1)


def _product_and_bias(dense: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum is the layer's output. The next kernel adds them."""
    if isinstance(dense, nn.Linear):
        return linear(x, [dense.weight]), dense.bias
    return dense(x), torch.zeros_like(dense.bias)


def _add_and_norm(output: Any, x: Tensor, residual: Tensor) -> Tensor:
    norm = output.LayerNorm
    return ops.add_layer_norm(
        *_product_and_bias(output.dense, x),
        residual,
        norm.weight,
        norm.bias,
        eps=norm.eps,
        dropout=_rate(output.dropout),
    )


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
