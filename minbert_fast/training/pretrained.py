"""Builds the model that a run starts from, in fp32 on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from minbert_fast.data.wording import Wording
from minbert_fast.encoder.grouped import stock_note
from minbert_fast.errors import InputError, option
from minbert_fast.families import RUNS_OWN_CODE, of_config
from minbert_fast.families.bert import Bert
from minbert_fast.families.family import is_decoder
from minbert_fast.families.views import Encoder
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.kinds.kind import Task
from minbert_fast.model.files import loading
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import UnknownModule
from minbert_fast.model.stock_loading import (
    case_notes,
    load_config,
    load_encoder,
    load_sentence_modules,
    load_tokenizer,
    longest_sequence,
)
from minbert_fast.model.word_head import load_word_head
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
        bert, info = load_encoder(name, config, settings.trust_remote_code)
        tokenizer = load_tokenizer(name, config, settings.trust_remote_code)
        try:
            sentence = load_sentence_modules(name, tokenizer, config) if start.keeps_parts else None
        except UnknownModule as reason:
            notes.append(f"Not kept: the sentence-transformers modules of {name}, as {reason}")
    notes += case_notes(name, tokenizer)
    if "AutoModel" in getattr(config, "auto_map", ()) and not hasattr(config, RUNS_OWN_CODE):
        notes.append(
            f"{name} has code of its own, which does not run without "
            f"{option('trust_remote_code', True)}; it loads as transformers' {config.model_type}"
        )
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
        task: chosen.head_spec(tasks[task], config.hidden_size, sentence)
        for task, chosen in settings.active_tasks.items()
    }
    limit = settings.max_length or longest_sequence(config)
    if any(spec.vector_pooling == SENTENCE for spec in specs.values()):
        if sentence is None:
            raise InputError(
                f"the pooling {SENTENCE} needs a sentence-transformers model, and {name} is none"
            )
        limit = sentence.layout.max_length
    family = of_config(config)
    rate = family.head_dropout(config) if settings.head_dropout is None else settings.head_dropout
    model = MultitaskModel(bert, specs, rate, sentence)
    if reason := model.stock_reason:
        note = stock_note(reason)
        notes.append(note[0].upper() + note[1:])
        if settings.graph_replay:
            raise InputError(f"minbert.graph_replay cannot replay {name}, because {reason}")
    if any(spec.vector_pooling == "pooler" for spec in specs.values()):
        if model.encoder.pooler is None:
            raise InputError(f"{name} has no pooler; choose the pooling cls, mean or max")
        if pretrained.lacks_pooler:
            notes.append(f"{name} has no pooler, so that starts from random weights")
    if any(stage.objective == "mlm" for stage in settings.stages):
        model.mlm = load_word_head(name, family, notes)
    for param in model.parameters():
        # Weights converted from TensorFlow keep transposed strides, which ZeRO cannot flatten.
        param.data = param.data.contiguous()
    if settings.activation_checkpointing:
        _recompute_activations(name, model)
    bert.graph_replay = settings.graph_replay
    wording = sentence.layout.wording() if sentence else Wording()
    return model, RunTokeniser(pretrained.tokenizer, limit, notes, wording=wording)


def _recompute_activations(name: str, model: MultitaskModel) -> None:
    bert, encoder = model.bert, model.encoder
    if isinstance(encoder, Encoder):  # The packed path can, even where transformers cannot.
        for layer in encoder.layers:
            layer.module.gradient_checkpointing = True
            layer.module._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
    elif bert.supports_gradient_checkpointing:
        # transformers renamed it within version 5.
        enable = getattr(
            bert, "activation_checkpointing_enable", bert.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    else:
        raise InputError(f"transformers has no activation_checkpointing for {name}; turn it off")


def _checked_config(name: str, settings: Settings) -> Any:
    config = load_config(name, settings.trust_remote_code)
    family = of_config(config)
    if is_decoder(config):
        raise InputError(f"cannot train {name}: the model is a decoder")
    if config.num_hidden_layers < 1:
        raise InputError(f"cannot train {name}: it has no layers")
    positions = getattr(config, "position_embedding_type", None)
    if positions not in (None, "absolute") and _loses_its_positions(config, positions):
        way_out = f"; its own code may serve, with {option('trust_remote_code', True)}"
        raise InputError(
            f"cannot train {name}: its position_embedding_type is {positions}, not absolute"
            + (way_out if hasattr(config, "auto_map") else "")
        )
    if settings.dropout is not None:
        family.set_dropout(config, settings.dropout)
    if (settings.layers or 0) > config.num_hidden_layers:
        raise InputError(
            f"minbert.layers is {settings.layers}; {name} has {config.num_hidden_layers}"
        )
    if settings.layers:
        family.keep_layers(config, settings.layers)
    return config


def _loses_its_positions(config: Any, positions: str) -> bool:
    """In transformers 5, which drops their weights and goes on as if they were absolute."""
    if hasattr(config, RUNS_OWN_CODE):
        return False
    return isinstance(of_config(config), Bert) or positions.startswith("relative_key")
