"""`Family`: all that the package knows about one kind of encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minbert_fast.families.views import Encoder
from minbert_fast.ops._attention import MAX_HEAD_SIZE

# As configs name them.
_ACTIVATIONS = {"relu", "gelu", "gelu_python"}
_ACTIVATIONS |= {"gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"}


class Leaf(Enum):
    """A module that the packed path computes from its weights."""

    TABLE = auto()
    LINEAR = auto()
    NORM = auto()
    DROPOUT = auto()
    ACTIVATION = auto()


@dataclass(frozen=True)
class Stack:
    """An `nn.ModuleList` of layers."""

    layer_class: str


@dataclass(frozen=True)
class Maybe:
    """It may also be absent, or an `nn.Identity`."""

    leaf: Leaf


Part = str | Stack | Leaf | Maybe
# For each of a family's classes, its children. A string names another of those classes.
Tree = Mapping[str, Mapping[str, Part]]


class Classifier(NamedTuple):
    """A stock classifier pools, and then has two linear layers with an activation between them."""

    pooling: str = "cls"
    activation: str = "tanh"  # As `model/heads.py` names it.


class Family(ABC):
    title: str  # As messages name it.
    model_type: str  # As its config names it.
    prefix: str  # Of its models' classes, as in BertModel and BertForMaskedLM.

    tree: Tree
    helpers: Mapping[str, str] = {}  # By class: a method that does some of `forward`'s work.
    has_biases = True  # Whether every linear layer and LayerNorm must have one.
    inputs: tuple[str, ...]  # The first parameters of the model's `forward`, in order.
    output_class = "BaseModelOutput"

    # Keys of its config.
    activation_key: str
    dropout_keys: tuple[str, ...]  # The first is the rate for hidden states.
    head_dropout_key: str

    # `model/bare` opens a family that maps BERT's keys to its own here, if only with {}.
    config_aliases: Mapping[str, str] | None = None
    config_constants: Mapping[str, Any] = {}  # What its code fixes, under BERT's keys.
    head_names = ("classifier", "pre_classifier", "qa_outputs")  # Of its stock heads' modules.

    # Stock heads that ignore padded positions, unless a label stands there.
    sentence_heads: tuple[str, ...] = (
        "ForSequenceClassification",
        "ForMultipleChoice",
        "ForNextSentencePrediction",
    )
    token_heads = ("ForTokenClassification", "ForMaskedLM", "ForPreTraining")
    # After the hidden layer that its stock heads on tokens have, if they have one.
    token_head_activation: str | None = None
    heads_pass_keywords = True  # Whether they hand any that they do not know to the encoder.

    @cached_property
    def source(self) -> str:
        """The module of transformers that defines its classes."""
        name = self.model_type.replace("-", "_")
        return f"transformers.models.{name}.modeling_{name}"

    @property
    def model_class(self) -> str:
        return f"{self.prefix}Model"

    @property
    def parts(self) -> list[str]:
        """The children of its model that compute the hidden states. Some may be absent."""
        return list(self.tree[self.model_class])

    @abstractmethod
    def view(self, model: Any) -> Encoder: ...

    @abstractmethod
    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        """Of a stock masked language model: the layers before the word table, and the bias."""

    def unsupported(self, config: Any) -> str | None:
        """Why the packed path cannot compute the model of that config, if it cannot."""
        if is_decoder(config):
            return "the model is a decoder"
        if (activation := getattr(config, self.activation_key)) not in _ACTIVATIONS:
            return f"its activation is {activation}, not a GELU or ReLU"
        if config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
            return f"its head size is above {MAX_HEAD_SIZE}"
        if config.num_hidden_layers < 1:
            return "it has no layers"
        return None

    def unrecognised(self, model: Any) -> str | None:
        """What the packed path would miss in a model that has the modules of `tree`."""
        return None

    def classifier(self, config: Any) -> Classifier | None:
        """None if its stock classifier has another form."""
        return Classifier()

    def set_classifier(self, config: Any, pooling: str) -> None:
        """As far as its config has a say, the stock classifier takes a head that pools so."""
        return

    @abstractmethod
    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        """Of a stock classifier: the layers before and after the activation."""

    def classifier_weights(self, classifier: Any) -> list[Tensor]:
        """The weight and the bias of each of those, for a head that has nothing else."""
        return [x for layer in self.classifier_layers(classifier) for x in layer.parameters()]

    def first_token_readers(self, sentence_head: Any) -> tuple[nn.Module, ...] | None:
        """If a stock head reads only the first token: its modules that are given all of them."""
        return None

    def position_origin(self, config: Any) -> int | None:
        """A token that has no position, and from whose id the others are counted."""
        return None

    def longest_sequence(self, config: Any) -> int:
        origin = self.position_origin(config)
        return config.max_position_embeddings - (0 if origin is None else origin + 1)

    def token_types(self, config: Any) -> int:
        return getattr(config, "type_vocab_size", 1)

    def default_positions(self, model: Any, given: Tensor) -> Tensor:
        """For a call without `position_ids`. `given` is a padded batch of ids or of vectors."""
        return torch.arange(given.shape[1], device=given.device)

    def default_types(self, model: Any, positions: Tensor) -> Tensor:
        """For a call without `token_type_ids`."""
        return torch.zeros_like(positions)

    def head_dropout(self, config: Any) -> float:
        own_rate = getattr(config, self.head_dropout_key)
        return getattr(config, self.dropout_keys[0]) if own_rate is None else own_rate

    def set_dropout(self, config: Any, rate: float) -> None:
        """Of the encoder, and of any head."""
        for key in self.dropout_keys:
            setattr(config, key, rate)
        if getattr(config, self.head_dropout_key) is not None:
            setattr(config, self.head_dropout_key, rate)

    def keep_layers(self, config: Any, count: int) -> None:
        """The first ones. Some configs also list a setting for each layer."""
        for key in ("layer_types", "attention_window"):
            if isinstance(by_layer := getattr(config, key, None), list):
                setattr(config, key, by_layer[:count])
        config.num_hidden_layers = count


def is_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_decoder", False) or getattr(config, "is_causal", False))


def stored_positions(embeddings: Any, given: Tensor) -> Tensor:
    """From a buffer, which users may have changed. The table refuses a sequence that is longer."""
    stored, length = embeddings.position_ids, given.shape[1]
    if length <= stored.shape[1]:
        return stored[:, :length]
    return torch.arange(length, device=given.device)
