"""What a training step minimises.

A step's rows are shared among ranks and micro-batches. `loss` gives one part's share of the step's
mean loss, so the shares add up to the same gradient however the rows were split.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.masking import Masker
from minbert_fast.data.tokens import Sequences, example_lengths
from minbert_fast.kinds.one_label.losses import Loss
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.ranking import ranking_loss


class Objective(Protocol):
    name: str
    rows: np.ndarray  # Those that it trains on.
    lengths: np.ndarray  # The tokens that the encoder reads for each row number.
    extra_modules: set[str]  # What it uses besides the embeddings and the layers.

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor: ...


@dataclass(frozen=True)
class Pairs:
    """A task's pairs, encoded apart for the ranking loss."""

    sides: Sequence[Sequences]
    text_ids: np.ndarray  # [rows, 2]
    positive: np.ndarray
    pooling: str
    scale: float

    @property
    def lengths(self) -> np.ndarray:
        return example_lengths(self.sides) * self.positive

    def groups(self, rows: np.ndarray) -> list[tuple[Sequences, str]]:
        return [(side.take(rows[self.positive[rows]]), self.pooling) for side in self.sides]

    def loss(
        self,
        model: MultitaskModel,
        vectors: Sequence[Tensor],
        rows: np.ndarray,
        step_rows: np.ndarray,
    ) -> Tensor:
        anchors, positives = vectors
        ids = model.send(self.text_ids[rows[self.positive[rows]]])
        losses = ranking_loss(anchors, positives, ids, self.scale)
        return losses.sum() / max(1, self.positive[step_rows].sum())


class Supervised:
    """A task's own loss, plus any weighted ranking loss on its positive pairs."""

    def __init__(
        self,
        task: str,
        inputs: Sequence[Sequences],
        labels: np.ndarray,
        pooling: str,
        loss: Loss,
        pairs: Pairs | None = None,
        ranking_weight: float = 0.0,
    ) -> None:
        self.name, self.inputs, self.labels, self.pooling = task, inputs, labels, pooling
        self.task_loss, self.pairs, self.ranking_weight = loss, pairs, ranking_weight
        self.rows = np.arange(len(labels))
        self.lengths: np.ndarray = example_lengths(inputs)
        # A bi-encoder's vectors serve the ranking loss too; a cross-encoder's cannot.
        self.encodes_pairs_again = len(inputs) == 1
        if pairs and self.encodes_pairs_again:
            self.lengths = self.lengths + pairs.lengths
        self.extra_modules = {f"heads.{task}", *_pooling_modules(pooling)}

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        groups = [(each.take(rows), self.pooling) for each in self.inputs]
        if self.pairs and self.encodes_pairs_again:
            groups += self.pairs.groups(rows)
        vectors = model.pool(groups)
        outputs = model.heads[self.name](*vectors[: len(self.inputs)])
        targets = model.send(self.labels[rows]).float()
        loss = self.task_loss(outputs, targets).sum() / len(step_rows)
        if not self.pairs:
            return loss
        sides = vectors[-2:]
        if not self.encodes_pairs_again:
            kept = model.send(np.flatnonzero(self.pairs.positive[rows]))
            sides = [side[kept] for side in sides]
        return loss + self.ranking_weight * self.pairs.loss(model, sides, rows, step_rows)


class Ranking:
    """The ranking loss alone, on batches of positive pairs."""

    def __init__(self, task: str, pairs: Pairs) -> None:
        self.name, self.pairs = f"{task} ranking", pairs
        self.rows, self.lengths = np.flatnonzero(pairs.positive), pairs.lengths
        self.extra_modules = _pooling_modules(pairs.pooling)

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        return self.pairs.loss(model, model.pool(self.pairs.groups(rows)), rows, step_rows)


class MaskedWords:
    def __init__(self, texts: Sequences, masker: Masker, seed: int) -> None:
        self.name, self.extra_modules = "mlm", {"mlm"}
        self.texts, self.masker, self.seed = texts, masker, seed
        self.rows, self.lengths = np.arange(len(texts)), texts.lengths

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        texts = self.texts.take(rows)
        corrupted, tokens = self.masker(texts, [[self.seed, step, row] for row in rows])
        logits = model.word_logits(corrupted, tokens)
        words = model.send(texts.ids[tokens]).long()
        predicted = self.masker.counts(self.lengths[step_rows]).sum()
        return F.cross_entropy(logits, words, reduction="sum") / max(1, predicted)


def _pooling_modules(pooling: str) -> set[str]:
    return {"bert.pooler"} if pooling == "pooler" else set()
