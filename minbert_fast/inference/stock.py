"""Opens a model of transformers or sentence-transformers as if a run had trained it."""

from contextlib import suppress
from typing import Any

import torch

from minbert_fast.errors import InputError, option
from minbert_fast.kinds.answering.kind import Answering
from minbert_fast.kinds.head import Choices, HeadSpec
from minbert_fast.kinds.keeping import Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.masked_words.kind import MaskedWords
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.reranking.kind import Reranking
from minbert_fast.kinds.retrieval.kind import Retrieval
from minbert_fast.kinds.tagging.kind import Tagging
from minbert_fast.model.files import loading
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.saving import Saved
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import UnknownModule
from minbert_fast.model.stock_loading import (
    load_config,
    load_encoder,
    load_sentence_modules,
    load_tokenizer,
    longest_sequence,
    quietly,
)

_WITH_A_HEAD = (
    Task("task", ("text",), Tagging("tags")),
    Task("task", ("question", "context"), Answering("answers")),
    Task("task", ("text",), MultiLabel("labels", ())),
    Task("task", ("query", "passage"), Reranking("label")),
)
_RETRIEVAL = Task("task", ("query", "document"), Retrieval("document"))
_MASKED_WORDS = Task("task", ("text",), MaskedWords(""))


def open_stock(name: str, trusts_code: bool) -> Saved[HeadSpec]:
    with loading(name), quietly(), torch.random.fork_rng([]):
        config = load_config(name, trusts_code)
        tokenizer = load_tokenizer(name, config, trusts_code)
        spec, sentence = _with_a_head(config), None
        if spec is None:
            try:
                sentence = load_sentence_modules(name, tokenizer, config)
            except UnknownModule as reason:
                raise InputError(f"cannot use {name}: {reason}") from None
            spec = _without_a_head(name, config, sentence)
        bert, _ = load_encoder(name, config, trusts_code)
        model = MultitaskModel(bert, {spec.task.name: spec}, sentence=sentence)
        if state := spec.stock_state(name, model):
            model.heads[spec.task.name].load_state_dict(state)
        spec.start(name, model, notes := list[str]())
        if notes:
            raise InputError(f"cannot use {name}: it lacks the weights of its head")
    limit = sentence.layout.max_length if sentence else longest_sequence(config)
    return Saved(model.eval(), tokenizer, min(limit, tokenizer.model_max_length))


def _with_a_head(config: Any) -> HeadSpec | None:
    for architecture in config.architectures or ():
        for task in _WITH_A_HEAD:
            with suppress(Unsuited):
                return task.kind.head_class().of_stock(architecture, config, task)
    return None


def _without_a_head(name: str, config: Any, sentence: SentenceModules | None) -> HeadSpec:
    classes = config.architectures or ["model"]
    if sentence is not None and not classes[0].endswith("Classification"):
        choices = Choices(has_sentence_modules=True, model_prompts=sentence.layout.prompts)
        return _RETRIEVAL.kind.head_class().chosen(_RETRIEVAL, choices)
    if classes[0].endswith(("ForMaskedLM", "ForPreTraining")):
        return _MASKED_WORDS.kind.head_class()(_MASKED_WORDS)
    raise InputError(
        f"{name} is a {classes[0]}, which is not used as it stands; give the model/ folder of a "
        f"run that starts from it, with {option('model')}"
    )
