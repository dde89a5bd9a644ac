"""A section of `minbert.tasks`: a task's files, labels, head and loss."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from torch import nn

from minbert_fast.course.tasks import Task
from minbert_fast.data.columns import Reading
from minbert_fast.data.spellings import folded
from minbert_fast.data.text import check_encoding
from minbert_fast.kinds.one_label.labels import MAX_CLASSES, Labels
from minbert_fast.kinds.one_label.losses import LOSSES
from minbert_fast.model.heads import HEADS
from minbert_fast.model.multitask import HeadSpec
from minbert_fast.model.pooling import POOLINGS
from minbert_fast.settings.fields import Count, NonNegative, Positive, Section, key_of

_MAX_ORDINAL_CLASSES = 100  # That loss takes their number squared in memory.
_LIST_THEM = "list them in order under classes, in the task's settings"
RANKING_NEEDS = "the ranking loss needs pairs that are labelled 0 or 1"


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
    label: str | None = None
    no_header: bool = False
    """The columns are then named 1, 2, 3."""
    encoding: Annotated[str, AfterValidator(check_encoding)] = "UTF-8"
    ignore_label: str | list[str] = Field(default=[])
    """Rows with such a label count as unlabelled."""
    kind: Literal["classes", "ordered", "score"] | None = None
    classes: Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    range: tuple[float, float] | None = None
    dev_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    split_seed: Annotated[int, Field(ge=0)] = 0
    """Apart from the run's seed, so that runs with different seeds share their dev rows."""
    head: Annotated[str, key_of(HEADS)] | None = None
    """By default linear for one text, and cross-encoder for a pair."""
    pooling: Annotated[str, key_of(POOLINGS)] | None = None
    """By default mean for a bi-encoder head, and cls for the others."""
    hidden_layers: Annotated[int, Field(ge=0)] = 0
    hidden_size: Count | None = None
    """By default the encoder's width."""
    loss: Annotated[str, key_of(LOSSES)] | None = None
    ordinal_exponent: Positive = 1.5
    ranking_weight: NonNegative = 0.0
    """Adds the ranking loss on the batch's positive pairs."""
    ranking_scale: Positive = 20.0
    loss_weight: Positive = 1.0
    sampling_weight: Positive = 1.0
    """Multiplies the task's share of the steps."""
    oversample: bool = False
    """Takes equally from every class."""
    max_train_examples: Count | None = None
    max_dev_examples: Count | None = None

    @property
    def text_columns(self) -> list[str] | None:
        return [self.text] if isinstance(self.text, str) else self.text

    @property
    def reading(self) -> Reading:
        ignored = [self.ignore_label] if isinstance(self.ignore_label, str) else self.ignore_label
        return Reading(self.no_header, self.encoding, tuple(ignored))

    def stated_labels(self, column: str) -> Labels | None:
        if self.range:
            return Labels(column, low=self.range[0], high=self.range[1])
        return (
            Labels(column, tuple(name.strip() for name in self.classes)) if self.classes else None
        )

    def head_spec(self, task: Task, width: int) -> HeadSpec:
        head = self.head or ("cross-encoder" if task.is_pair else "linear")
        return HeadSpec(
            task=task,
            head=head,
            pooling=self.pooling or ("mean" if HEADS[head].separate else "cls"),
            loss=self.loss or self._default_loss(task.labels),
            hidden=(self.hidden_size or width,) * self.hidden_layers,
            ordinal_exponent=self.ordinal_exponent,
        )

    def problem(self, task: Task) -> str | None:
        """Why these parts do not go together for this task, if they do not."""
        spec, labels = self.head_spec(task, width=1), task.labels
        head, loss = HEADS[spec.head], spec.build_loss()
        if head.texts != len(task.text_columns):
            return f"the {spec.head} head takes {head.texts} text(s), not {len(task.text_columns)}"
        if not loss.fits():
            return f"the {spec.loss} loss cannot serve a label that is {labels}"
        if spec.loss == "ordinal" and labels.classes > _MAX_ORDINAL_CLASSES:
            return f"the ordinal loss takes up to {_MAX_ORDINAL_CLASSES} classes; learn a score"
        if not head.has_layers and loss.outputs > 1:
            return (
                f"the {spec.head} head gives one number, and {spec.loss} needs one for each class"
            )
        if not head.has_layers and self.hidden_layers:
            return f"the {spec.head} head has no layers, so it takes no hidden_layers"
        if not labels.has_order and loss.needs_order:
            return f"the {spec.loss} loss needs the order of the classes; {_LIST_THEM}"
        if not labels.has_order and (self.ranking_weight or not head.has_layers):
            return f"no class is known to mean similar; {_LIST_THEM}, with that one last"
        if self.ranking_weight and not task.can_rank:
            return RANKING_NEEDS
        if self.oversample and not labels.are_classes:
            return "oversample needs classes, and this task has scores"
        return None

    def _default_loss(self, labels: Labels) -> str:
        if not labels.are_classes:
            return "squared-error"
        if self.kind == "ordered":
            return "ordinal"
        return "binary-cross-entropy" if labels.classes == 2 else "cross-entropy"

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.classes and (self.range or self.kind == "score"):
            raise ValueError("a score has a range, and no classes")
        if self.range and self.kind in ("classes", "ordered"):
            raise ValueError(f"range is for a score, and kind is {self.kind}")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range is [lowest, highest]")
        if self.classes and len({folded(x.strip()) for x in self.classes}) < len(self.classes):
            raise ValueError("classes names one twice; letter case does not set two apart")
        return self
