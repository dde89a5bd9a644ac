"""From pooled vectors to a task's outputs: logits, or a score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "tanh": torch.tanh,
    "relu": F.relu,
    "gelu-norm": lambda x: F.layer_norm(F.gelu(x), x.shape[-1:]),  # As in ModernBERT's heads.
}


@dataclass(frozen=True)
class HeadShape:
    width: int  # Of a pooled vector.
    outputs: int
    top_score: float | None  # The top of the range when the output is a score; None for logits.
    hidden: tuple[int, ...] = ()
    dropout: float = 0.0
    activation: str = "gelu"


class Head(nn.Module):
    texts = 2  # In an example.
    separate = True  # Whether each text is encoded by itself, as in a bi-encoder.
    has_layers = True  # Otherwise it only compares two vectors, and gives one number.

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape


class Layers(Head):
    """Dropout and a linear layer, after any hidden layers, over features of the vectors."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__(shape)
        vectors = 2 if self.separate else 1
        inputs = self.features(*[torch.ones(1, shape.width)] * vectors).shape[1]
        sizes = pairwise((inputs, *shape.hidden, shape.outputs))
        layers = [nn.Linear(*size) for size in sizes]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        # Starting mid-range spares the encoder the large first gradients of a score near zero.
        nn.init.constant_(layers[-1].bias, (shape.top_score or 0) / 2)
        self.hidden, self.output = nn.ModuleList(layers[:-1]), layers[-1]
        self.dropout = nn.Dropout(shape.dropout)
        if self.is_stock:  # So that the output layer sees the vector nearly as it is.
            nn.init.eye_(layers[0].weight)

    @property
    def is_stock(self) -> bool:
        """Whether it has the layers of transformers' classifiers. With GELU, the default, it is
        like any other head."""
        shape = self.shape
        return not self.separate and shape.hidden == (shape.width,) and shape.activation != "gelu"

    def features(self, *vectors: Tensor) -> Tensor:
        return torch.cat(vectors, dim=1)

    def forward(self, *vectors: Tensor) -> Tensor:
        return _linear(self.output, self.dropout(self.last_features(*vectors))).float()

    def last_features(self, *vectors: Tensor) -> Tensor:
        """What the output layer reads."""
        x = self.features(*vectors).to(self.output.weight.dtype)
        for layer in self.hidden:
            # BERT's pooler has no dropout before it.
            x = _linear(layer, x if self.is_stock else self.dropout(x))
            x = ACTIVATIONS[self.shape.activation](x)
        return x


def _linear(layer: nn.Module, x: Tensor) -> Tensor:
    # For so small a product, autocast's casts cost more than they save, and they round the scores.
    with torch.autocast(x.device.type, enabled=False):
        return layer(x)


class Linear(Layers):
    texts, separate = 1, False


class CrossEncoder(Layers):
    separate = False


class Concatenation(Layers):
    """[u, v]"""


class Sbert(Layers):
    def features(self, *vectors: Tensor) -> Tensor:
        u, v = vectors
        return torch.cat([u, v, (u - v).abs(), _cosine(u, v)], dim=1)


class DifferenceProduct(Layers):
    def features(self, *vectors: Tensor) -> Tensor:
        u, v = vectors
        return torch.cat([(u - v).abs(), u * v], dim=1)


class ScaledCosine(Layers):
    """The cosine, times a weight and plus a bias that are learnt."""

    def __init__(self, shape: HeadShape) -> None:
        # Dropping the only feature would leave nothing.
        super().__init__(replace(shape, dropout=0.0))

    def features(self, *vectors: Tensor) -> Tensor:
        return _cosine(*vectors)


class Cosine(Head):
    """The cosine, laid over the range of scores: 2.5 (cosine + 1) for STS. For two classes the same
    fraction is the probability."""

    has_layers = False

    def fraction(self, cosine: Tensor) -> Tensor:
        return (cosine + 1) / 2

    def forward(self, u: Tensor, v: Tensor) -> Tensor:
        fraction, top = self.fraction(_cosine(u, v)), self.shape.top_score
        return fraction.logit(eps=1e-6) if top is None else fraction * top


class ReluCosine(Cosine):
    def fraction(self, cosine: Tensor) -> Tensor:
        return cosine.relu()


class DotProduct(Head):
    has_layers = False

    def forward(self, u: Tensor, v: Tensor) -> Tensor:
        return (u.float() * v.float()).sum(dim=1, keepdim=True)


def _cosine(u: Tensor, v: Tensor) -> Tensor:
    # BERT's cosines crowd near 1, where bf16 has few values.
    return F.cosine_similarity(u.float(), v.float())[:, None]


HEADS: dict[str, type[Head]] = {
    "linear": Linear,
    "cross-encoder": CrossEncoder,
    "concatenation": Concatenation,
    "sbert": Sbert,
    "difference-product": DifferenceProduct,
    "cosine": Cosine,
    "relu-cosine": ReluCosine,
    "scaled-cosine": ScaledCosine,
    "dot-product": DotProduct,
}
