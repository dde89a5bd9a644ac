"""Typed views of an encoder's modules, under the same names in every family.

A view copies nothing. Take a new one for each call, as users may swap a module at any time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

# An attribute of transformers' model, which sets `is_int8` in each layer's view.
INT8 = "_minbert_int8"
HOLDERS = "_minbert_holders"  # Another, which sets `holders` in its view.

FAMILY = "_minbert_family"  # Of a model whose class is not transformers'.

# `holder(*inputs, function=...)` calls the function while some weights are at hand.
Holder = Callable[..., Any]

# The kernels' activations, by the names of the classes that compute them in transformers.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


def activation_of(module: nn.Module) -> str:
    return ACTIVATIONS[type(module).__name__]


def rate_of(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0


class Embeddings(NamedTuple):
    words: nn.Embedding
    positions: nn.Embedding | None
    types: nn.Embedding | None
    norm: nn.LayerNorm
    dropout: nn.Dropout
    projection: nn.Linear | None = None  # From narrower tables to the layers' width.


class RelativeBias(NamedTuple):
    """What attention adds to a score, in every layer."""

    table: nn.Embedding  # [buckets, heads]
    buckets: Callable[[Tensor], Tensor]  # Of distances, each a query's place less its key's.


class Rotation(NamedTuple):
    frequencies: Tensor  # [head size / 2], in radians for each position.
    scale: float


class Attention(NamedTuple):
    module: Any  # transformers' own.
    head_size: int
    rate: float  # Of its dropout, which is 0 in evaluation.
    window: int | None = None  # A query sees the keys that are at most this far away.
    rotation: str | None = None  # One of the encoder's.


class Branch(NamedTuple):
    """How a sublayer joins the residual stream."""

    dense: nn.Linear
    dropout: nn.Dropout | None
    norm: nn.LayerNorm | None  # Of the sum. In a pre-norm layer, of the sublayer's input, if any.


class Layer(NamedTuple):
    """Under PEFT, any `nn.Linear` here may be LoRA's wrapper of one."""

    module: Any  # transformers' own.
    attention: Attention
    query_key_value: tuple[nn.Linear, ...]  # Three, or one for them all.
    attention_branch: Branch
    expansion: nn.Linear
    activation: str
    feed_forward_branch: Branch
    is_pre_norm: bool = False
    # If it has one, half of the expansion is activated and gates the other half.
    gate_dropout: nn.Dropout | None = None
    is_int8: bool = False  # Whether its linear layers multiply in int8.

    @property
    def recomputes(self) -> bool:
        """Whether activation checkpointing is on."""
        return getattr(self.module, "gradient_checkpointing", False)


class Encoder(NamedTuple):
    module: Any  # transformers' model.
    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: nn.LayerNorm | None = None
    pooler: nn.Module | None = None
    relative_bias: RelativeBias | None = None
    rotations: dict[str, Rotation] | None = None
    # Where ranks share the weights out: one for the embeddings, and then one for each layer.
    holders: tuple[Holder, ...] = ()

    @property
    def words(self) -> nn.Embedding:
        return self.embeddings.words

    @property
    def recomputes(self) -> bool:
        return any(layer.recomputes for layer in self.layers)

    @property
    def window(self) -> int | None:
        """The narrowest of any layer."""
        windows = (layer.attention.window for layer in self.layers)
        return min((each for each in windows if each is not None), default=None)

    def depths(self) -> dict[nn.Parameter, int]:
        """In layers down from the heads. The last is at 1, and the embeddings are lowest."""
        downwards: list[list[Any]] = [[layer.module] for layer in reversed(self.layers)]
        downwards[0].append(self.final_norm)
        downwards.append([*self.embeddings, self.relative_bias and self.relative_bias.table])
        return {
            param: depth
            for depth, parts in enumerate(downwards, 1)
            for part in parts
            if part is not None
            for param in part.parameters()
        }


class Opaque(NamedTuple):
    """An encoder that only its own `forward` computes."""

    module: Any

    @property
    def pooler(self) -> nn.Module | None:
        """Only one of BERT's form, which takes the hidden states and ends in tanh."""
        pooler = getattr(self.module, "pooler", None)
        return pooler if isinstance(getattr(pooler, "activation", None), nn.Tanh) else None

    @property
    def words(self) -> nn.Embedding:
        return self.module.get_input_embeddings()

    def depths(self) -> dict[nn.Parameter, int]:
        """As `Encoder.depths`. Where the layers share their weights, all lie halfway down."""
        count = self.module.config.num_hidden_layers
        stacks = [
            part
            for part in self.module.modules()
            if isinstance(part, nn.ModuleList) and len(part) == count
        ]
        depths = dict.fromkeys(self.module.parameters(), count + 1 if stacks else count // 2 + 1)
        for stack in reversed(stacks):  # A list within a layer may be as long, so the outer wins.
            for index, layer in enumerate(stack):
                depths |= dict.fromkeys(layer.parameters(), count - index)
        for part in self.module.children():
            if type(part).__name__.endswith("Norm"):  # Of the last layer's output.
                depths |= dict.fromkeys(part.parameters(), 1)
        return depths | dict.fromkeys(self.pooler.parameters() if self.pooler else (), 0)


AnyEncoder = Encoder | Opaque
