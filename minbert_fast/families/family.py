"""`Family`: all that the package knows about one kind of encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.families.views import Encoder


class Leaf(Enum):
    """A module that the packed path computes from its weights."""

    TABLE = auto()
    LINEAR = auto()
    NORM = auto()
    DROPOUT = auto()
    GELU = auto()


@dataclass(frozen=True)
class Stack:
    """An `nn.ModuleList` of layers."""

    layer_class: str


# For each of a family's classes, its children. A string names another of those classes.
Tree = Mapping[str, Mapping[str, str | Stack | Leaf]]


class Family(ABC):
    title: str  # As messages name it.
    model_type: str  # As its config names it.
    prefix: str  # Of its models' classes, as in BertModel and BertForMaskedLM.

    tree: Tree
    helpers: Mapping[str, str] = {}  # By class: a method that does some of `forward`'s work.
    inputs: tuple[str, ...]  # The first parameters of the model's `forward`, in order.
    output_class = "BaseModelOutput"

    # Keys of its config.
    activation_key: str
    dropout_keys: tuple[str, ...]  # The first is the rate for hidden states.
    head_dropout_key: str

    # Stock heads that ignore padded positions, unless a label stands there.
    sentence_heads = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
    token_heads = ("ForTokenClassification", "ForMaskedLM", "ForPreTraining")
    has_tanh_classifier = False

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
        """The children of its model that compute the hidden states."""
        return list(self.tree[self.model_class])

    @abstractmethod
    def view(self, model: Any) -> Encoder: ...

    @abstractmethod
    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        """Of a stock masked language model: the layers before the word table, and the bias."""

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        """Of a stock classifier, with `has_tanh_classifier`: the layers before and after tanh."""
        raise NotImplementedError

    def first_token_reader(self, sentence_head: Any) -> nn.Module | None:
        """The module of a stock head that takes the hidden states, if it reads only the first."""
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
