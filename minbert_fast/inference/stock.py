"""Opens a model of transformers or sentence-transformers as if a run had trained it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from minbert_fast.errors import InputError, option
from minbert_fast.families import FAMILIES
from minbert_fast.kinds.answering.kind import Answering
from minbert_fast.kinds.head import Choices, HeadSpec
from minbert_fast.kinds.keeping import Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.masked_words.kind import MaskedWords
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.one_label.classes import StockClasses
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.kinds.one_label.score import Score
from minbert_fast.kinds.reranking.kind import Reranking
from minbert_fast.kinds.retrieval.kind import Retrieval
from minbert_fast.kinds.tagging.kind import Tagging
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.opening import opened
from minbert_fast.model.saving import Saved
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import UnknownModule
from minbert_fast.model.stock_loading import load_sentence_modules, longest_sequence

_ONE, _PAIR = ("text",), ("sentence1", "sentence2")
_SCORE = Score("label", is_bounded=False)  # Its range leaves the output as it is.
# A classifier does not say whether it reads one text or two, nor what its one output means.
_WITH_A_HEAD = (
    Task("task", _ONE, Tagging("tags")),
    Task("task", ("question", "context"), Answering("answers")),
    *(Task("task", texts, MultiLabel("labels", ())) for texts in (_ONE, _PAIR)),
    Task("task", ("query", "passage"), Reranking("label")),
    *(Task("task", texts, _SCORE) for texts in (_ONE, _PAIR)),  # Or classes, with more outputs.
)
_RETRIEVAL = Task("task", ("query", "document"), Retrieval("document"))
_MASKED_WORDS = Task("task", _ONE, MaskedWords(""))
_WITH_A_WORD_HEAD = ("ForMaskedLM", "BertForPreTraining")


def open_stock(name: str, trusts_code: bool, needs_head: bool = True) -> Saved[HeadSpec]:
    return opened(name, trusts_code, partial(_with_its_head, name, needs_head))


def _with_its_head(name: str, needs_head: bool, bert: Any, tokenizer: Any) -> Saved[HeadSpec]:
    config, sentence = bert.config, None
    if not (readings := _readings(config)):
        try:
            sentence = load_sentence_modules(name, tokenizer, config)
        except UnknownModule as reason:
            raise InputError(f"cannot use {name}: {reason}") from None
        readings = [_without_a_head(name, config, sentence, needs_head)]
    spec = readings[0]
    model = MultitaskModel(bert, {spec.task.name: spec}, sentence=sentence)
    if state := spec.stock_state(name, model):
        model.heads[spec.task.name].load_state_dict(state)
    spec.start(name, model, notes := list[str]())
    if notes:
        raise InputError(f"cannot use {name}: it lacks the weights of its head")
    limit = sentence.layout.max_length if sentence else longest_sequence(config)
    limit = min(limit, tokenizer.model_max_length)
    return Saved(model.eval(), tokenizer, limit, readings=tuple(readings) if readings[1:] else ())


def _readings(config: Any) -> list[HeadSpec]:
    """The tasks that its head can serve, all with the same weights."""
    specs = []
    for architecture in (config.architectures or ())[:1]:
        for task in _WITH_A_HEAD:
            with suppress(Unsuited):
                spec = task.kind.head_class().of_stock(architecture, config, task)
                specs.append(_as_it_stands(spec))
    return specs


def _as_it_stands(spec: HeadSpec) -> HeadSpec:
    if not isinstance(spec, PooledHead):
        return spec
    names = spec.build_loss().labels.names
    kind = StockClasses("label", names, has_order=False) if names else _SCORE
    return replace(spec, task=replace(spec.task, kind=kind))


def _without_a_head(
    name: str, config: Any, sentence: SentenceModules | None, needs_head: bool
) -> HeadSpec:
    stock_class = (config.architectures or ["Model"])[0]
    has_word_head = stock_class.endswith(_WITH_A_WORD_HEAD) and config.model_type in FAMILIES
    if sentence is None and needs_head and has_word_head:
        return _MASKED_WORDS.kind.head_class()(_MASKED_WORDS)
    is_bare = stock_class.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
    if needs_head and not is_bare and (sentence is None or stock_class.endswith("Classification")):
        raise InputError(
            f"{name} is a {stock_class}, which is not used as it stands; give the model/ folder of "
            f"a run that starts from it, with {option('model')}"
        )
    prompts = sentence.layout.prompts if sentence else {}
    choices = Choices(has_sentence_modules=sentence is not None, model_prompts=prompts)
    return _RETRIEVAL.kind.head_class().chosen(_RETRIEVAL, choices)
