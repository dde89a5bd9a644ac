"""A section of `minbert.tasks`: a task's files, labels, head and loss."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from torch import nn

from minbert_fast.data.columns import Reading
from minbert_fast.data.spellings import folded
from minbert_fast.data.text import check_encoding
from minbert_fast.kinds import KINDS
from minbert_fast.kinds.head import Choices, HeadSpec
from minbert_fast.kinds.kind import Stated, Task
from minbert_fast.kinds.one_label.classes import MAX_CLASSES
from minbert_fast.kinds.one_label.losses import LOSSES
from minbert_fast.model.heads import ACTIVATIONS, HEADS
from minbert_fast.model.pooling import POOLINGS, SENTENCE
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.settings.fields import Count, NonNegative, Positive, Section, key_of

RANKING_NEEDS = "the ranking loss needs pairs that are labelled 0 or 1"
MAX_NEGATIVES = 50


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[^\W_][\w-]{0,63}", name):
        raise ValueError("a task's name is up to 64 letters, digits, _ and -")
    # A head's parameters are named after its task, and so are its scores and curves.
    if hasattr(nn.ModuleDict(), name) or name in ("overall", "mlm", "step"):
        raise ValueError(f'"{name}" is reserved; choose another name for the task')
    return name


TaskName = Annotated[str, AfterValidator(_check_name)]


class TaskSettings(Section):
    train: str | None = None
    dev: str | None = None
    text: str | list[str] | None = None
    label: str | list[str] | None = None
    """Several name a column of 0 and 1 for each label of a multi-label task."""
    no_header: bool = False
    """The columns are then named 1, 2, 3."""
    encoding: Annotated[str, AfterValidator(check_encoding)] = "UTF-8"
    ignore_label: str | list[str] = Field(default=[])
    """Rows with such a label count as unlabelled."""
    kind: Annotated[str, key_of(KINDS)] | None = None
    classes: Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    range: tuple[float, float] | None = None
    dev_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    split_seed: Annotated[int, Field(ge=0)] = 0
    """Apart from the run's seed, so that runs with different seeds share their dev rows."""
    head: Annotated[str, key_of(HEADS)] | None = None
    """By default linear for one text, and cross-encoder for a pair."""
    pooling: Annotated[str, key_of({**POOLINGS, SENTENCE: None})] | None = None
    """By default mean for a bi-encoder head, and cls for the others."""
    hidden_layers: Annotated[int, Field(ge=0)] = 0
    hidden_size: Count | None = None
    """By default the encoder's width."""
    hidden_activation: Annotated[str, key_of(ACTIVATIONS)] = "gelu"
    keep_head: bool = True
    """Goes on from the starting model's head, if it has one that suits."""
    metric: str | None = None
    threshold: (
        Annotated[float, Field(gt=0, lt=1)] | Literal["f1", "macro_f1", "micro_f1"] | None
    ) = None
    """The positive class's least probability, or the score by which dev chooses that."""
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None
    loss: Annotated[str, key_of(LOSSES)] | None = None
    ordinal_exponent: Positive = 1.5
    ranking_weight: NonNegative = 0.0
    """Adds the ranking loss on the batch's positive pairs."""
    ranking_scale: Positive = 20.0
    query_prompt: str | None = None
    document_prompt: str | None = None
    """For retrieval. By default those of a sentence-transformers model."""
    mined_negatives: Annotated[int, Field(ge=0, le=MAX_NEGATIVES)] = 0
    """For each query, so many of the documents that the starting model wrongly ranks highest."""
    loss_weight: Positive = 1.0
    sampling_weight: Positive = 1.0
    """Multiplies the task's share of the steps."""
    oversample: bool = False
    """Takes equally from every class."""
    both_orders: bool = False
    """Exchanges a pair's texts at every other use in training."""
    max_train_examples: Count | None = None
    max_dev_examples: Count | None = None

    @property
    def text_columns(self) -> list[str] | None:
        return [self.text] if isinstance(self.text, str) else self.text

    @property
    def reading(self) -> Reading:
        ignored = [self.ignore_label] if isinstance(self.ignore_label, str) else self.ignore_label
        return Reading(self.no_header, self.encoding, tuple(ignored))

    @property
    def stated(self) -> Stated:
        return Stated(tuple(name.strip() for name in self.classes or ()), self.range)

    def head_spec(
        self, task: Task, width: int, sentence: SentenceModules | None = None
    ) -> HeadSpec:
        choices = self.choices(width)
        if sentence is not None:
            prompts = sentence.layout.prompts
            choices = replace(choices, has_sentence_modules=True, model_prompts=prompts)
        return task.kind.head_class().chosen(task, choices)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """What the user has set stays."""
        unset = {key: x for key, x in defaults.items() if not self.states(key)}
        return self.model_copy(update=unset)

    def states(self, key: str) -> bool:
        return key in self.model_fields_set and getattr(self, key) is not None

    def problem(self, task: Task) -> str | None:
        """Why these parts do not go together for this task, if they do not."""
        if problem := self.head_spec(task, width=1).problem(self.choices(width=1)):
            return problem
        return RANKING_NEEDS if self.ranking_weight and not task.can_rank else None

    def choices(self, width: int = 1) -> Choices:
        return Choices(
            head=self.head,
            pooling=self.pooling,
            loss=self.loss,
            hidden=(self.hidden_size or width,) * self.hidden_layers,
            ordinal_exponent=self.ordinal_exponent,
            ranks_pairs=self.ranking_weight > 0,
            oversamples=self.oversample,
            activation=self.hidden_activation,
            threshold=self.threshold,
            class_weights=self.class_weights,
            query_prompt=self.query_prompt,
            document_prompt=self.document_prompt,
            mined_negatives=self.mined_negatives,
            both_orders=self.both_orders,
        )

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.classes and (self.range or self.kind == "score"):
            raise ValueError("a score has a range, and no classes")
        if self.range and self.kind not in (None, "score"):
            raise ValueError(f"range is for a score, and kind is {self.kind}")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range is [lowest, highest]")
        if self.classes and len({folded(x.strip()) for x in self.classes}) < len(self.classes):
            raise ValueError("classes names one twice; letter case does not set two apart")
        return self
