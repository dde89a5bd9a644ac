"""A cross-encoder with one output, which learns from short lists of one query's passages.

A list's loss is the cross-entropy of the softmax over its scores, against its grades' shares
(ListNet; Cao et al., 2007). Each score is also learnt as the logit of being relevant. That keeps
the scores of different queries on one scale, and uses the lists that have nothing relevant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import Sequences
from minbert_fast.data.wording import Wording
from minbert_fast.kinds.bundles import Bundles, beside, bundled
from minbert_fast.kinds.head import Choices, Encoded, Exporter
from minbert_fast.kinds.keeping import Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.padded import Padded
from minbert_fast.kinds.reranking.kind import Reranking, passages_in
from minbert_fast.kinds.structured import objects
from minbert_fast.kinds.vector_head import OnVectors, pooling_of, stock_classifier
from minbert_fast.model.heads import CrossEncoder, HeadShape
from minbert_fast.model.multitask import MultitaskModel

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

LIST_LENGTH = 8


class _OfAList:
    outputs = 1

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Both are [passages]."""
        shares = targets / targets.sum().clamp(min=1e-9)
        alone = F.binary_cross_entropy_with_logits(outputs, (targets > 0).float())
        return alone - (shares * outputs.log_softmax(0)).sum()


@dataclass(frozen=True)
class RerankingHead(OnVectors):
    pooling: str
    hidden: Sequence[int] = ()
    activation: str = "gelu"

    head = "cross-encoder"
    settings, pipeline, highest_rate = ("head", "pooling", "hidden"), "text-ranking", 5e-5

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        return cls(task, pooling_of(task, choices), choices.hidden, choices.activation)

    def problem(self, choices: Choices) -> str | None:
        if choices.head not in (None, self.head):
            return "reranking has the cross-encoder head; for a bi-encoder, the kind is retrieval"
        return super().problem(choices)

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        stock = stock_classifier(architecture, config)
        if config.num_labels != 1:
            raise Unsuited(f"it gives {config.num_labels} logits, and not one score")
        known = replace(task, kind=Reranking("label"))
        return cls(known, stock.pooling, (config.hidden_size,), stock.activation)

    def build_loss(self) -> _OfAList:
        return _OfAList()

    def build_head(self, width: int, dropout: float, config: Any) -> CrossEncoder:
        return CrossEncoder(HeadShape(width, 1, None, tuple(self.hidden), dropout, self.activation))

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Bundles:
        lists = list(map(passages_in, texts[1]))
        queries = [query for query, each in zip(texts[0], lists, strict=True) for _ in each]
        pairs = super().encode(tokeniser, [queries, [x for each in lists for x in each]], None)
        grades = np.zeros(len(queries)) if targets is None else np.concatenate(list(targets))
        counts = np.array(list(map(len, lists)))
        return Bundles(pairs.inputs, targets, counts=counts, parts=grades.astype(np.float32))

    def for_training(self, encoded: Encoded) -> Bundles:
        own, rng = bundled(encoded), np.random.default_rng(0)
        lists = [x for each in own.ranges() for x in _lists(rng.permutation(each), own.parts)]
        return own.regrouped(np.concatenate(lists), np.array(list(map(len, lists))))

    @property
    def examples_a_row(self) -> int:
        return LIST_LENGTH

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """[passages]"""

        def scores(pairs: Sequences, _: np.ndarray) -> Tensor:
            return model.heads[self.task.name](*model.pool([(pairs, self.pooling)]))[:, 0]

        return bundled(batch).each_sequence(model, scores)

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        if not (counts := bundled(batch).counts.tolist()):
            return outputs
        grades = beside(bundled(batch).parts, outputs).split(counts)
        return torch.stack(list(map(self.build_loss(), outputs.split(counts), grades)))

    def fixed_losses(self, model: MultitaskModel, batch: Encoded) -> None:
        """The lists differ in length."""

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        return objects(each.tolist() for each in outputs.split(bundled(batch).counts.tolist()))

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        return {"scores": self.of_padded(model, inputs)[:, 0]}

    def onnx_program(self, wording: Wording | None) -> str:
        return f"{self.onnx_run(wording, 'scores')}prediction = float(scores[0])"

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.kinds.stock_forms import StockForm

        form = StockForm.of(saved, self)

        def write(folder: Path, name: str) -> str:
            weight, bias = (each.detach() for each in form.head.output.parameters())
            form.write(folder, weight, bias, ["score"], problem_type="regression")
            return f"{form.program(name)}prediction = float(outputs)"

        return write


def _lists(passages: np.ndarray, grades: np.ndarray) -> list[np.ndarray]:
    """Each passage is in one. Where the relevant ones are fewer than the lists, they repeat."""
    relevant, others = passages[grades[passages] > 0], passages[grades[passages] == 0]
    count = math.ceil(len(passages) / LIST_LENGTH)
    if len(relevant):
        count = max(count, math.ceil(len(others) / (LIST_LENGTH - 1)))
        relevant = np.resize(relevant, max(count, len(relevant)))
    dealt = np.concatenate([relevant, others])
    return [dealt[start::count] for start in range(count)]
