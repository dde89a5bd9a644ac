"""A head on pooled vectors, and one of the losses for classes and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.spellings import quoted
from minbert_fast.data.wording import Wording
from minbert_fast.kinds import fitting
from minbert_fast.kinds.head import Choices, Encoded, Exporter, Fit, Frozen
from minbert_fast.kinds.keeping import Kept, Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.losses import LOSSES, Loss
from minbert_fast.kinds.one_label.score import Score
from minbert_fast.kinds.padded import Padded
from minbert_fast.kinds.threshold import best_threshold
from minbert_fast.kinds.vector_head import (
    OnVectors,
    head_of,
    pooling_of,
    stock_classifier,
    stock_names,
)
from minbert_fast.model.heads import HEADS, Head, HeadShape, ScaledCosine
from minbert_fast.model.multitask import MultitaskModel

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

_MAX_ORDINAL_CLASSES = 100  # That loss takes their number squared in memory.
_MAX_FITTED_CLASSES = 1000  # With more, the fit could take longer than the training.
_FEW_PAIRS = 5000  # From so few, a model that compares vectors does not learn to read pairs.
_LIST_THEM = "list them in order under classes, in the task's settings"


def _labels(task: Task) -> Labels:
    assert isinstance(task.kind, Labels)
    return task.kind


@dataclass(frozen=True)
class PooledHead(OnVectors):
    head: str
    pooling: str
    loss: str
    hidden: Sequence[int] = ()
    ordinal_exponent: float = 1.5
    activation: str = "gelu"  # After each hidden layer.
    threshold: float | None = None  # The positive class is predicted from this probability on.

    settings = (
        *("head", "pooling", "loss", "hidden", "oversamples", "class_weights", "threshold"),
        "both_orders",
    )
    fits_frozen_vectors = True

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        head, pooling = head_of(task, choices), pooling_of(task, choices)
        loss = choices.loss or _labels(task).default_loss
        shape = choices.hidden, choices.ordinal_exponent, choices.activation
        threshold = None if isinstance(choices.threshold, str) else choices.threshold
        return cls(task, head, pooling, loss, *shape, threshold)

    @classmethod
    def automatic(cls, task: Task, choices: Choices, examples: int) -> dict[str, Any]:
        classes = _labels(task).classes
        suits_a_cosine = not classes or (classes == 2 and examples <= _FEW_PAIRS)
        is_open = not (choices.head or choices.pooling or choices.hidden)
        if task.is_pair and choices.has_sentence_modules and suits_a_cosine and is_open:
            return {"head": "scaled-cosine"}
        return super().automatic(task, choices, examples)

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        stock, names = stock_classifier(architecture, config), stock_names(config)
        if config.problem_type == "multi_label_classification":
            raise Unsuited("it gives several labels to a text")
        labels: Labels = Classes("", names)
        loss = "cross-entropy"
        if len(names) == 1 and isinstance(task.kind, Score):
            labels, loss = Score(""), "squared-error"
        elif len(names) == 1 and config.problem_type == "regression":
            raise Unsuited("it gives a score")
        elif len(names) == 1:  # A reranker's logit.
            labels, loss = Classes("", ("LABEL_0", "LABEL_1")), "binary-cross-entropy"
        head, hidden = head_of(task, Choices()), (config.hidden_size,)
        known = replace(task, kind=labels)
        return cls(known, head, stock.pooling, loss, hidden, activation=stock.activation)

    def kept_for(self, task: Task, loss: str | None, is_stock: bool, may_widen: bool) -> Kept:
        from minbert_fast.kinds.one_label.keeping import keep

        return keep(self, task, loss, is_stock, may_widen)

    def frozen_fit(self, is_untrained: bool) -> Fit | None:
        is_small = _labels(self.task).classes <= _MAX_FITTED_CLASSES
        return fitting.whole_fit(self, is_untrained) if is_small else None

    def softened(self, head: Any, frozen: Frozen) -> dict[str, Tensor]:
        if self.build_loss().reads_a_score or self.compares_vectors:
            return {}
        return fitting.softened(head, frozen)

    def problem(self, choices: Choices) -> str | None:
        head, loss, labels = HEADS[self.head], self.build_loss(), _labels(self.task)
        if problem := super().problem(choices) or self.texts_problem():
            return problem
        if choices.both_orders and not self.task.is_pair:
            return "both_orders needs pairs, and this task has one text"
        if choices.both_orders and choices.ranks_pairs:
            return "both_orders does not go with ranking_weight; leave one out"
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
        if not labels.are_classes:
            name = choices.first_stated("oversamples", "class_weights", "threshold")
            return name and f"{name} needs classes, and this task has {labels.summary}"
        if choices.threshold == "micro_f1":
            return "threshold is micro_f1, which is a score of multi-label tasks"
        if choices.threshold and not self.takes_a_threshold:
            return "threshold needs two classes, and a loss that gives their probabilities"
        return _weights_problem(labels, choices.class_weights)

    @property
    def takes_a_threshold(self) -> bool:
        return len(self.probability_names) == 2

    def build_loss(self) -> Loss:
        return LOSSES[self.loss](_labels(self.task), self.ordinal_exponent)

    def build_head(self, width: int, dropout: float, config: Any = None) -> Head:
        loss = self.build_loss()
        top_score = loss.labels.top if loss.reads_a_score else None
        shape = HeadShape(
            width, loss.outputs, top_score, tuple(self.hidden), dropout, self.activation
        )
        return HEADS[self.head](shape)

    @property
    def compares_vectors(self) -> bool:
        head = HEADS[self.head]
        return not head.has_layers or (head is ScaledCosine and not self.hidden)

    def example_weights(self, targets: np.ndarray, choices: Choices) -> np.ndarray | None:
        if not (given := choices.class_weights):
            return None
        labels, places = _labels(self.task), targets.astype(np.int64)
        if isinstance(given, str):
            weights = 1 / np.bincount(places)[places]
        else:
            by_class = np.ones(labels.classes)
            by_class[list(map(labels.parse, given))] = list(given.values())
            weights = by_class[places]
        return (weights / weights.mean()).astype(np.float32)

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        if self.threshold is None:
            return self.build_loss().predict(outputs).numpy()
        return self._by_threshold(self.confidences(outputs, batch))

    def confidences(self, outputs: Tensor, batch: Encoded) -> np.ndarray | None:
        """The probability of the positive class, or among more than two of the likeliest."""
        loss, labels = self.build_loss(), _labels(self.task)
        if not self.probability_names:
            # Two classes that are learnt as a score have an order, so the score ranks them.
            return outputs[:, 0].double().numpy() if labels.classes == 2 else None
        # In fp32, confident answers would all be 1, and lose their order.
        probabilities = loss.class_logits(outputs).double().softmax(1).numpy()
        return probabilities[:, labels.positive] if labels.classes == 2 else probabilities.max(1)

    def tuned(self, dev: Outcome, metric: str) -> Self:
        assert dev.confidences is not None
        is_positive = dev.labels == _labels(self.task).positive
        threshold = best_threshold(is_positive, dev.confidences, is_macro=metric == "macro_f1")
        return replace(self, threshold=threshold)

    def decided(self, outcome: Outcome) -> Outcome:
        predictions = self._by_threshold(outcome.confidences).astype(outcome.labels.dtype)
        return replace(outcome, predictions=predictions)

    @property
    def decision(self) -> dict[str, Any]:
        return {} if self.threshold is None else {"threshold": self.threshold}

    def _by_threshold(self, confidences: np.ndarray | None) -> np.ndarray:
        assert confidences is not None and self.threshold is not None
        positive = _labels(self.task).positive
        return np.where(confidences >= self.threshold, positive, 1 - positive)

    def probabilities(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        if not self.probability_names:
            return super().probabilities(outputs, batch)
        return self.build_loss().class_logits(outputs).softmax(1).numpy()

    @property
    def probability_names(self) -> tuple[str, ...]:
        loss = self.build_loss()
        logits = loss.class_logits(torch.empty(0, loss.outputs)).shape[1]
        return loss.labels.names if logits == loss.labels.classes and not loss.reads_a_score else ()

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        outputs, loss = self.of_padded(model, inputs), self.build_loss()
        if not loss.labels.are_classes:
            return {"predictions": loss.labels.low + loss.labels.unit * loss.predict(outputs)}
        named = {"predictions": loss.predict(outputs).long()}
        if not self.probability_names:
            return named | {"scores": outputs[:, 0]}
        logits, positive = loss.class_logits(outputs), loss.labels.positive
        if self.threshold is not None:
            is_positive = logits.softmax(1)[:, positive] >= self.threshold
            named["predictions"] = (is_positive if positive else ~is_positive).long()
        return named | {"probabilities": logits.softmax(1), "logits": logits}

    def onnx_program(self, wording: Wording | None) -> str:
        classes = _labels(self.task).values.tolist()
        reading = f"{classes!r}[predictions[0]]" if classes else "float(predictions[0])"
        return f"{self.onnx_run(wording, 'predictions')}prediction = {reading}"

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.kinds.one_label.export import exporter

        return exporter(saved, self)

    def unknown_part(self) -> str | None:
        return super().unknown_part() or (None if self.loss in LOSSES else f"the loss {self.loss}")


def _weights_problem(labels: Labels, weights: Mapping[str, float] | str | None) -> str | None:
    for name in weights if isinstance(weights, Mapping) else ():
        if labels.parse(name) is None:
            return f"class_weights names {quoted(name)}; expected {labels}"
    return None
