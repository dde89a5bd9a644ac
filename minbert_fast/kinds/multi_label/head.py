"""A logit for each label, and a threshold for each that dev chooses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.spellings import quoted
from minbert_fast.data.wording import Wording
from minbert_fast.kinds import fitting
from minbert_fast.kinds.head import Choices, Encoded, Exporter, Fit, Frozen
from minbert_fast.kinds.keeping import Kept, Unsuited, listed
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.padded import Padded
from minbert_fast.kinds.threshold import best_shared_threshold, best_threshold
from minbert_fast.kinds.vector_head import (
    OnVectors,
    head_of,
    pooling_of,
    stock_classifier,
    stock_names,
)
from minbert_fast.model.heads import HEADS, Head, HeadShape
from minbert_fast.model.multitask import MultitaskModel

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

PROBLEM_TYPE = "multi_label_classification"
_FEWEST_FOR_ITS_OWN = 10  # A label with fewer dev examples takes the shared threshold.
_MAX_FITTED_LABELS = 500


@dataclass(frozen=True)
class _EachLabel:
    outputs: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)


@dataclass(frozen=True)
class MultiLabelHead(OnVectors):
    head: str
    pooling: str
    hidden: Sequence[int] = ()
    activation: str = "gelu"
    thresholds: Sequence[float] = ()  # For each label. Without them, one half.

    settings, passes = ("head", "pooling", "hidden", "threshold"), 2
    fits_frozen_vectors = True

    @property
    def kind(self) -> MultiLabel:
        assert isinstance(self.task.kind, MultiLabel)
        return self.task.kind

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        shape = head_of(task, choices), pooling_of(task, choices), choices.hidden
        spec = cls(task, *shape, choices.activation)
        if isinstance(choices.threshold, float):
            return replace(spec, thresholds=(choices.threshold,) * len(spec.kind.names))
        return spec

    def problem(self, choices: Choices) -> str | None:
        if not HEADS[self.head].has_layers:
            return f"the {self.head} head gives one number, and each label needs its own"
        return super().problem(choices) or self.texts_problem()

    def build_loss(self) -> _EachLabel:
        return _EachLabel(len(self.kind.names))

    def build_head(self, width: int, dropout: float, config: Any) -> Head:
        hidden, outputs = tuple(self.hidden), len(self.kind.names)
        return HEADS[self.head](HeadShape(width, outputs, None, hidden, dropout, self.activation))

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        stock = stock_classifier(architecture, config)
        if config.problem_type != PROBLEM_TYPE:
            raise Unsuited("it gives one label to a text")
        known = replace(task, kind=MultiLabel("labels", stock_names(config)))
        hidden = (config.hidden_size,)
        return cls(known, head_of(task, Choices()), stock.pooling, hidden, stock.activation)

    def kept_for(self, task: Task, loss: str | None, is_stock: bool, may_widen: bool) -> Kept:
        before, kind = self.kind, task.kind
        assert isinstance(kind, MultiLabel)
        sources = list(map(before.place, kind.names))
        places = tuple(map(str, range(len(before.names))))
        if is_stock and kind.names == places and not any(x is not None for x in sources):
            return Kept(self, kind, remarks=("its ids are the labels",))
        if all(source is None for source in sources):
            raise Unsuited(f"its labels are {listed(list(map(quoted, before.names)))}")
        new = [quoted(name) for name, x in zip(kind.names, sources, strict=True) if x is None]
        remarks = [f"it gains {listed(new)}"] if new else []
        if lacking := [name for name in before.names if kind.place(name) is None]:
            named = listed(list(map(quoted, lacking)))
            remarks.append(f"it still has {named}" if may_widen else f"it loses {named}")
        if may_widen:
            kind = replace(kind, names=(*kind.names, *lacking))
        return Kept(self, kind, tuple(map(before.place, kind.names)), tuple(remarks))

    def frozen_fit(self, is_untrained: bool) -> Fit | None:
        return (
            fitting.whole_fit(self, is_untrained)
            if len(self.kind.names) <= _MAX_FITTED_LABELS
            else None
        )

    def softened(self, head: Any, frozen: Frozen) -> dict[str, Tensor]:
        return fitting.softened(head, frozen)

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        return self._by_threshold(self.confidences(outputs, batch))

    def confidences(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        return outputs.double().sigmoid().numpy()

    def probabilities(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        return outputs.sigmoid().numpy()

    @property
    def probability_names(self) -> tuple[str, ...]:
        return self.kind.names

    @property
    def takes_a_threshold(self) -> bool:
        return True

    @property
    def usual_threshold(self) -> str:
        return "macro_f1"

    def tuned(self, dev: Outcome, metric: str) -> Self:
        """Micro F1 is best at one threshold for all labels."""
        assert dev.confidences is not None
        is_so = dev.labels.astype(bool)
        shared = best_shared_threshold(is_so.ravel(), dev.confidences.ravel())
        thresholds = [
            best_threshold(own, probabilities, is_macro=False)
            if metric != "micro_f1" and own.sum() >= _FEWEST_FOR_ITS_OWN and not own.all()
            else shared
            for own, probabilities in zip(is_so.T, dev.confidences.T, strict=True)
        ]
        return replace(self, thresholds=tuple(thresholds))

    def decided(self, outcome: Outcome) -> Outcome:
        assert outcome.confidences is not None
        return replace(outcome, predictions=self._by_threshold(outcome.confidences))

    @property
    def decision(self) -> dict[str, Any]:
        by_label = dict(zip(self.kind.names, self.thresholds, strict=False))
        return {"threshold": by_label} if by_label else {}

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        logits = self.of_padded(model, inputs)
        is_so = logits.sigmoid() >= logits.new_tensor(self.thresholds or 0.5)
        return {"predictions": is_so, "probabilities": logits.sigmoid(), "logits": logits}

    def onnx_program(self, wording: Wording | None) -> str:
        return (
            f"{self.onnx_run(wording, 'predictions')}labels = {list(self.kind.names)!r}\n"
            "prediction = [label for label, is_so in zip(labels, predictions[0]) if is_so]"
        )

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.kinds.stock_forms import StockForm

        form, names = StockForm.of(saved, self), list(self.kind.names)

        def write(folder: Path, name: str) -> str:
            last, settings = form.head.output, {"problem_type": PROBLEM_TYPE}
            logits = [math.log(x / (1 - x)) for x in self.thresholds] or [0.0]
            bias = last.bias.detach() - torch.tensor(logits)
            form.write(folder, last.weight.detach(), bias, names, **settings)
            return (
                f"{form.program(name)}labels = {names!r}\n"
                "prediction = [label for label, logit in zip(labels, outputs) if logit >= 0]"
            )

        return write

    def _by_threshold(self, confidences: np.ndarray) -> np.ndarray:
        return (confidences >= np.array(self.thresholds or 0.5)).astype(np.int8)
