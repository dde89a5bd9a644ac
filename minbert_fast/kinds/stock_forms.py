"""Writes a head on one pooled vector as transformers' classifier or, where that has no such layers,
as a stack of sentence-transformers' modules."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.errors import InputError
from minbert_fast.kinds.vector_head import CLASSIFIER, OnVectors
from minbert_fast.model.multitask import is_built_in
from minbert_fast.model.saving import Saved, save_stock
from minbert_fast.model.sentence import Dense
from minbert_fast.model.stock import IDENTITY, name_outputs, with_our_encoder, write_sentence_model

# A stock classifier puts a layer and tanh between [CLS] and its output. For a head that has none,
# the layer scales by this: tanh then changes no more than fp32 rounds, and the weights fit in fp16.
_SHRINK = 2.0**-12
_ACTIVATIONS = {"gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}
EXAMPLE = {False: '"A fine film."', True: '("How do I swim?", "How can I learn to swim?")'}


@dataclass(frozen=True)
class StockForm:
    saved: Saved
    spec: OnVectors
    config: Any  # Of the classifier. None for a stack.

    @classmethod
    def of(cls, saved: Saved, spec: OnVectors) -> "StockForm":
        """Raises if the head has neither form."""
        task = spec.task.name
        if not is_built_in(type(saved.model.heads[task])):
            raise made_by_own_code(task)
        if spec.separate:
            raise InputError(
                f"the {spec.head} head of {task} has no stock form: it is a layer over two texts' "
                "vectors. A cross-encoder, a dot-product and the cosine heads have one"
            )
        family, config = saved.model.family, copy.deepcopy(saved.model.bert.config)
        family.set_classifier(config, spec.pooling)
        stock = family.classifier(config)
        is_bare = stock == ("cls", "tanh") and spec.pooling in ("cls", "pooler") and not spec.hidden
        has_one_layer = tuple(spec.hidden) == (config.hidden_size,)
        if is_bare or (has_one_layer and stock == (spec.pooling, spec.activation)):
            return cls(saved, spec, config)
        if spec.hidden and spec.activation not in _ACTIVATIONS:
            raise InputError(
                f"{task} has no stock form: only ModernBERT's classifier has {spec.activation}, "
                "after one hidden layer and the pooling cls or mean"
            )
        return cls(saved, spec, None)

    @property
    def is_classifier(self) -> bool:
        return self.config is not None

    @property
    def head(self) -> Any:
        return self.saved.model.heads[self.spec.task.name]

    def write(
        self, folder: Path, weight: Tensor, bias: Tensor, names: Sequence[str], **settings: Any
    ) -> None:
        """With that output layer. The names of its outputs and `settings` go into a config."""
        if not self.is_classifier:
            return self._write_stack(folder, weight, bias)
        name_outputs(self.config, names)
        # Or `CrossEncoder` would put a sigmoid on a single output.
        self.config.update(settings | {"sentence_transformers": {"activation_fn": IDENTITY}})
        if self.spec.hidden:
            pooler = self.head.hidden[0].state_dict()
        elif self.spec.pooling == "pooler":
            pooler = self.saved.model.bert.pooler.dense.state_dict()
        else:
            width = weight.shape[1]
            pooler = {"weight": _SHRINK * torch.eye(width), "bias": torch.zeros(width)}
            weight = weight / _SHRINK
        stock = with_our_encoder(self.saved, self.config, CLASSIFIER)
        hidden, last = self.saved.model.family.classifier_layers(stock)
        hidden.load_state_dict(pooler)
        last.load_state_dict({"weight": weight, "bias": bias})
        return save_stock(stock, folder)

    def program(self, name: str) -> str:
        """Lines that set `outputs` to the last layer's, for one example."""
        if self.spec.task.is_pair:
            return f"{loading('CrossEncoder', name)}(outputs,) = model.predict([{EXAMPLE[True]}])\n"
        if not self.is_classifier:
            return (
                f"{loading('SentenceTransformer', name)}outputs = model.encode({EXAMPLE[False]})\n"
            )
        return (
            "from transformers import AutoModelForSequenceClassification, AutoTokenizer\n\n"
            f"model = AutoModelForSequenceClassification.from_pretrained({name})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({name})\n"
            f'inputs = tokenizer({EXAMPLE[False]}, truncation=True, return_tensors="pt")\n'
            "(outputs,) = model(**inputs).logits\n"
        )

    def _write_stack(self, folder: Path, weight: Tensor, bias: Tensor) -> None:
        spec = self.spec
        dense = [Dense(x.weight, x.bias, _ACTIVATIONS[spec.activation]()) for x in self.head.hidden]
        dense.append(Dense(weight, bias, nn.Identity()))
        settings = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
        write_sentence_model(
            self.saved, spec.pooling, folder, dense, settings if spec.task.is_pair else {}
        )


def made_by_own_code(task: str) -> InputError:
    return InputError(f"{task} has no stock form: code of your own makes its predictions")


def loading(kind: str, name: str) -> str:
    return f"from sentence_transformers import {kind}\n\nmodel = {kind}({name})\n"
