"""A head on pooled vectors, and one of the losses for classes and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.tokens import join
from minbert_fast.kinds.head import Choices, Encoded, Exporter, HeadSpec
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.losses import LOSSES, Loss
from minbert_fast.model.fixed import Fixed, pooled
from minbert_fast.model.heads import HEADS, Head, HeadShape
from minbert_fast.model.multitask import MultitaskModel, is_built_in
from minbert_fast.model.pooling import POOLINGS

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

_MAX_ORDINAL_CLASSES = 100  # That loss takes their number squared in memory.
_LIST_THEM = "list them in order under classes, in the task's settings"


def _labels(task: Task) -> Labels:
    assert isinstance(task.kind, Labels)
    return task.kind


@dataclass(frozen=True)
class PooledHead(HeadSpec):
    head: str
    pooling: str
    loss: str
    hidden: Sequence[int] = ()
    ordinal_exponent: float = 1.5

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        head = choices.head or ("cross-encoder" if task.is_pair else "linear")
        pooling = choices.pooling or ("mean" if HEADS[head].separate else "cls")
        loss = choices.loss or _labels(task).default_loss
        return cls(task, head, pooling, loss, choices.hidden, choices.ordinal_exponent)

    def problem(self, choices: Choices) -> str | None:
        head, loss, labels = HEADS[self.head], self.build_loss(), _labels(self.task)
        if head.texts != (texts := len(self.task.text_columns)):
            return f"the {self.head} head takes {head.texts} text(s), not {texts}"
        if not loss.fits():
            return f"the {self.loss} loss cannot serve a label that is {labels}"
        if self.loss == "ordinal" and labels.classes > _MAX_ORDINAL_CLASSES:
            return f"the ordinal loss takes up to {_MAX_ORDINAL_CLASSES} classes; learn a score"
        if not head.has_layers and loss.outputs > 1:
            return (
                f"the {self.head} head gives one number, and {self.loss} needs one for each class"
            )
        if not head.has_layers and self.hidden:
            return f"the {self.head} head has no layers, so it takes no hidden_layers"
        if not labels.has_order and loss.needs_order:
            return f"the {self.loss} loss needs the order of the classes; {_LIST_THEM}"
        if not labels.has_order and (choices.ranks_pairs or not head.has_layers):
            return f"no class is known to mean similar; {_LIST_THEM}, with that one last"
        return None if labels.are_classes else super().problem(choices)

    def build_loss(self) -> Loss:
        return LOSSES[self.loss](_labels(self.task), self.ordinal_exponent)

    def build_head(self, width: int, dropout: float) -> Head:
        loss = self.build_loss()
        top_score = loss.labels.top if loss.reads_a_score else None
        shape = HeadShape(width, loss.outputs, top_score, tuple(self.hidden), dropout)
        return HEADS[self.head](shape)

    @property
    def separate(self) -> bool:
        return HEADS[self.head].separate

    @property
    def compares_vectors(self) -> bool:
        return not HEADS[self.head].has_layers

    @property
    def vector_pooling(self) -> str:
        return self.pooling

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """Logits or a score, [examples, the loss's outputs]."""
        vectors = model.pool([(each, self.pooling) for each in batch.inputs])
        return model.heads[self.task.name](*vectors)

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        targets = torch.from_numpy(batch.targets).to(outputs.device, non_blocking=True)
        return self.build_loss()(outputs, targets.float())

    def fixed_losses(self, model: MultitaskModel, batch: Encoded) -> Fixed | None:
        head, loss = model.heads[self.task.name], self.build_loss()
        # A user's own may hold a state, or branch on a value.
        if not (is_built_in(type(head)) and is_built_in(type(loss))):
            return None
        vectors = pooled(model.encoder, join(batch.inputs), POOLINGS[self.pooling])
        sides = len(batch.inputs)

        def compute(numbers: Tensor, targets: Tensor) -> Tensor:
            return loss(head(*vectors.compute(numbers).chunk(sides)), targets)

        return Fixed(
            vectors.key, (*vectors.inputs, torch.from_numpy(batch.targets).float()), compute
        )

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        return self.build_loss().predict(outputs).numpy()

    def probabilities(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        if not self.probability_names:
            return super().probabilities(outputs, batch)
        return self.build_loss().class_logits(outputs).softmax(1).numpy()

    @property
    def probability_names(self) -> tuple[str, ...]:
        loss = self.build_loss()
        logits = loss.class_logits(torch.empty(0, loss.outputs)).shape[1]
        return loss.labels.names if logits == loss.labels.classes and not loss.reads_a_score else ()

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.kinds.one_label.export import exporter

        return exporter(saved, self)

    def unknown_part(self) -> str | None:
        if self.head not in HEADS:
            return f"the head {self.head}"
        return None if self.loss in LOSSES else f"the loss {self.loss}"
