"""Builds the model that a run starts from, in fp32 on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from minbert_fast.data.wording import Wording
from minbert_fast.encoder.packed import unsupported_reason
from minbert_fast.errors import InputError
from minbert_fast.families import FAMILIES
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.kinds.kind import Task
from minbert_fast.model.files import loading
from minbert_fast.model.multitask import MultitaskModel, WordPredictor
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.saving import (
    case_notes,
    load_config,
    load_encoder,
    load_sentence_modules,
    load_tokenizer,
    load_word_predictor,
    longest_sequence,
)
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import UnknownModule
from minbert_fast.settings.schema import Settings
from minbert_fast.training.start import Start
from minbert_fast.training.tokeniser import RunTokeniser


@dataclass(frozen=True)
class Pretrained:
    name: str
    bert: Any
    tokenizer: Any
    sentence: SentenceModules | None
    lacks_pooler: bool


def load_pretrained(settings: Settings, start: Start, notes: list[str]) -> Pretrained:
    """What transformers would log about it goes into `notes`."""
    name, sentence = start.name, None
    torch.manual_seed(settings.seed)
    with loading(name):
        config = _checked_config(name, settings)
        bert, info = load_encoder(name, config=config, output_loading_info=True)
        tokenizer = load_tokenizer(name, config)
        try:
            sentence = load_sentence_modules(name, tokenizer, config) if start.keeps_parts else None
        except UnknownModule as reason:
            notes.append(f"Not kept: the sentence-transformers modules of {name}, as {reason}")
    notes += case_notes(name, tokenizer)
    if (settings.max_length or 0) > (limit := longest_sequence(config)):
        raise InputError(
            f"minbert.max_length is {settings.max_length}; the model's limit is {limit}"
        )
    if sentence and settings.max_length:
        sentence.layout = replace(sentence.layout, max_length=settings.max_length)
    return Pretrained(name, bert, tokenizer, sentence, bool(info["missing_keys"]))


def with_heads(
    pretrained: Pretrained, settings: Settings, tasks: Mapping[str, Task], notes: list[str]
) -> tuple[MultitaskModel[HeadSpec], RunTokeniser]:
    name, bert, sentence = pretrained.name, pretrained.bert, pretrained.sentence
    config = bert.config
    specs = {
        task: chosen.head_spec(tasks[task], config.hidden_size, sentence is not None)
        for task, chosen in settings.active_tasks.items()
    }
    limit = settings.max_length or longest_sequence(config)
    if any(spec.vector_pooling == SENTENCE for spec in specs.values()):
        if sentence is None:
            raise InputError(
                f"the pooling {SENTENCE} needs a sentence-transformers model, and {name} is none"
            )
        limit = sentence.layout.max_length
    family = FAMILIES[config.model_type]
    if any(spec.vector_pooling == "pooler" for spec in specs.values()):
        if family.view(bert).pooler is None:
            raise InputError(f"{family.title} has no pooler; choose the pooling cls, mean or max")
        if pretrained.lacks_pooler:
            notes.append(f"{name} has no pooler, so that starts from random weights")
    model = MultitaskModel(bert, specs, family.head_dropout(config), sentence)
    if any(stage.objective == "mlm" for stage in settings.stages):
        model.mlm = _word_predictor(name, notes)
    for param in model.parameters():
        # Weights converted from TensorFlow keep transposed strides, which ZeRO cannot flatten.
        param.data = param.data.contiguous()
    if settings.activation_checkpointing:
        # transformers renamed it within version 5.
        enable = getattr(
            bert, "activation_checkpointing_enable", bert.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    bert.graph_replay = settings.graph_replay
    wording = sentence.layout.wording() if sentence else Wording()
    return model, RunTokeniser(pretrained.tokenizer, limit, notes, wording=wording)


def _checked_config(name: str, settings: Settings) -> Any:
    config = load_config(name)
    family = FAMILIES[config.model_type]
    if reason := unsupported_reason(family, config):
        raise InputError(f"cannot train {name}: {reason}")
    # transformers 5 drops the weights of other kinds, and goes on as if they were absolute.
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise InputError(
            f"cannot train {name}: its position_embedding_type is {positions}, not absolute"
        )
    if settings.dropout is not None:
        family.set_dropout(config, settings.dropout)
    if (settings.layers or 0) > config.num_hidden_layers:
        raise InputError(
            f"minbert.layers is {settings.layers}; {name} has {config.num_hidden_layers}"
        )
    config.num_hidden_layers = settings.layers or config.num_hidden_layers
    return config


def _word_predictor(name: str, notes: list[str]) -> WordPredictor:
    with loading(name):
        stock, info = load_word_predictor(name)
    transform, bias = FAMILIES[stock.config.model_type].word_predictor(stock)
    missing = {param for key, param in stock.named_parameters() if key in info["missing_keys"]}
    if not missing.isdisjoint(transform.parameters()):
        notes.append(
            f"{name} has no masked-language-model head, so that starts from random weights"
        )
    return WordPredictor(transform, bias)
