"""Typed views of an encoder's modules, under the same names in every family.

A view copies nothing. Take a new one for each call, as users may swap a module at any time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

# An attribute of transformers' model, which sets `is_int8` in each layer's view.
INT8 = "_minbert_int8"
HOLDERS = "_minbert_holders"  # Another, which sets `holders` in its view.

# `holder(*inputs, function=...)` calls the function while some weights are at hand.
Holder = Callable[..., Tensor]


class SelfAttention(Protocol):
    """What transformers' attention modules have in common."""

    training: bool
    attention_head_size: int
    scaling: float
    is_causal: bool
    dropout: nn.Dropout
    config: Any


class Block(Protocol):
    """What transformers' layers have in common."""

    training: bool
    gradient_checkpointing: bool
    _gradient_checkpointing_func: Callable[..., Tensor]


class Embeddings(NamedTuple):
    words: nn.Embedding
    positions: nn.Embedding
    types: nn.Embedding | None
    norm: nn.LayerNorm
    dropout: nn.Dropout


class Branch(NamedTuple):
    """How a sublayer joins the residual stream."""

    dense: nn.Linear
    dropout: nn.Dropout | None
    norm: nn.LayerNorm  # Of the sum; in a pre-norm layer, of the sublayer's input.


class Layer(NamedTuple):
    """Under PEFT, any `nn.Linear` here may be LoRA's wrapper of one."""

    module: Block
    attention: SelfAttention
    query_key_value: tuple[nn.Linear, nn.Linear, nn.Linear]
    attention_branch: Branch
    expansion: nn.Linear
    feed_forward_branch: Branch
    is_pre_norm: bool = False
    is_int8: bool = False  # Whether its linear layers multiply in int8.


class Encoder(NamedTuple):
    module: Any  # transformers' model.
    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: nn.LayerNorm | None = None
    pooler: nn.Module | None = None
    # Where ranks share the weights out: one for the embeddings, and then one for each layer.
    holders: tuple[Holder, ...] = ()

    @property
    def recomputes(self) -> bool:
        """Whether activation checkpointing is on."""
        return any(layer.module.gradient_checkpointing for layer in self.layers)

    def depths(self) -> dict[nn.Parameter, int]:
        """In layers down from the heads. The last is at 1, and the embeddings are lowest."""
        downwards = [*([layer.module] for layer in reversed(self.layers)), self.embeddings]
        return {
            param: depth
            for depth, parts in enumerate(downwards, 1)
            for part in parts
            if isinstance(part, nn.Module)
            for param in part.parameters()
        }
