"""What a training step minimises.

A step's rows are shared among ranks and micro-batches. `loss` gives one part's share of the step's
mean loss, so the shares add up to the same gradient however the rows were split.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.masking import Masker
from minbert_fast.data.tokens import Sequences, example_lengths, join
from minbert_fast.kinds.head import Encoded, HeadSpec
from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.training.ranking import ranking_loss


class Objective(Protocol):
    name: str
    rows: np.ndarray  # Those that it trains on.
    lengths: np.ndarray  # The tokens that the encoder reads for each row number.
    extra_modules: set[str]  # What it uses besides the embeddings and the layers.
    compares_rows: bool = False  # If so, its loss depends on which rows share a micro-batch.
    examples_a_row: int = 1  # The places that one takes in a batch.

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor: ...

    def fixed_loss(self, model: MultitaskModel, rows: np.ndarray) -> Fixed | None:
        """`loss` of a whole step, for graph replay. None if it has no such form."""
        return None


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


class Supervised(Objective):
    """A task's own loss."""

    def __init__(
        self, spec: HeadSpec, encoded: Encoded, weights: np.ndarray | None = None, seed: int = 0
    ) -> None:
        self.name, self.spec, self.weights, self.seed = spec.task.name, spec, weights, seed
        self.encoded, self.examples_a_row = spec.for_training(encoded), spec.examples_a_row
        self.lengths = self.encoded.lengths
        self.rows = np.arange(len(self.lengths))
        self.extra_modules = {f"heads.{self.name}", *pooling_modules(spec.vector_pooling)}

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        batch = self.spec.varied(self.encoded.take(rows), (self.seed, 1 + step))
        losses = self.spec.losses(self.spec.outputs(model, batch), batch)
        return self._share(model, losses, rows, step_rows)

    def fixed_loss(self, model: MultitaskModel, rows: np.ndarray) -> Fixed | None:
        losses = self.spec.fixed_losses(model, self.encoded.take(rows))
        if losses is None:
            return None
        terms = max(1, self.spec.terms(self.encoded, rows))
        key = self.name, terms, losses.key
        if self.weights is None:
            return losses._replace(key=key, compute=lambda *x: losses.compute(*x).sum() / terms)

        def weighted(weights: Tensor, *inputs: Tensor) -> Tensor:
            return (weights * losses.compute(*inputs)).sum() / terms

        inputs = torch.from_numpy(self.weights[rows]), *losses.inputs
        return Fixed(key, inputs, weighted, losses.tokens)

    def _share(
        self, model: MultitaskModel, losses: Tensor, rows: np.ndarray, step_rows: np.ndarray
    ) -> Tensor:
        if self.weights is not None:
            losses = losses * model.send(self.weights[rows])
        return losses.sum() / max(1, self.spec.terms(self.encoded, step_rows))


class BothOrders(Supervised):
    """Holds each pair twice: after the file's rows come the same with their texts exchanged."""

    def __init__(
        self, spec: HeadSpec, forwards: Encoded, backwards: Encoded, weights: np.ndarray | None
    ) -> None:
        assert forwards.targets is not None
        inputs = [join(both) for both in zip(forwards.inputs, backwards.inputs, strict=True)]
        encoded = Encoded(inputs, np.tile(forwards.targets, 2))
        super().__init__(spec, encoded, None if weights is None else np.tile(weights, 2))
        self.rows = np.arange(len(forwards.targets))  # A pass still takes each pair once.


class WithRanking(Supervised):
    """Adds the ranking loss on the positive pairs, for a head on pooled vectors."""

    compares_rows = True

    def __init__(
        self,
        spec: HeadSpec,
        encoded: Encoded,
        pairs: Pairs,
        weight: float,
        weights: np.ndarray | None = None,
    ) -> None:
        super().__init__(spec, encoded, weights)
        self.pairs, self.weight = pairs, weight
        # A bi-encoder's vectors serve the ranking loss too; a cross-encoder's cannot.
        if not spec.separate:
            self.lengths = self.lengths + pairs.lengths

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        batch = self.encoded.take(rows)
        groups = [(each, self.spec.vector_pooling) for each in batch.inputs]
        if not self.spec.separate:
            groups += self.pairs.groups(rows)
        vectors = model.pool(groups)
        outputs = model.heads[self.name](*vectors[: len(batch.inputs)])
        loss = self._share(model, self.spec.losses(outputs, batch), rows, step_rows)
        sides = vectors[-2:]
        if self.spec.separate:
            kept = model.send(np.flatnonzero(self.pairs.positive[rows]))
            sides = [side[kept] for side in sides]
        return loss + self.weight * self.pairs.loss(model, sides, rows, step_rows)

    def fixed_loss(self, model: MultitaskModel, rows: np.ndarray) -> None:
        """The number of positive pairs differs from batch to batch."""


class Ranking(Objective):
    """The ranking loss alone, on batches of positive pairs."""

    compares_rows = True

    def __init__(self, task: str, pairs: Pairs) -> None:
        self.name, self.pairs = f"{task} ranking", pairs
        self.rows, self.lengths = np.flatnonzero(pairs.positive), pairs.lengths
        self.extra_modules = pooling_modules(pairs.pooling)

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        return self.pairs.loss(model, model.pool(self.pairs.groups(rows)), rows, step_rows)


class OfVectors(Objective):
    """A loss over the vectors of all of a step's rows, however they are shared out."""

    @abstractmethod
    def vectors(self, model: MultitaskModel, rows: np.ndarray) -> Tensor: ...

    @abstractmethod
    def of_vectors(self, vectors: Sequence[Tensor], parts: Sequence[np.ndarray]) -> Tensor:
        """The step's loss, from what `vectors` gave for each part of its rows."""

    def loss(
        self, model: MultitaskModel, rows: np.ndarray, step_rows: np.ndarray, step: int
    ) -> Tensor:
        """Of these rows alone. For a step in several parts, the stepper caches gradients."""
        vectors = self.vectors(model, rows)
        return self.of_vectors([vectors], [rows]) if len(rows) else vectors.sum()


class MaskedWords(Objective):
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


def pooling_modules(pooling: str) -> set[str]:
    return {"pooler": {"bert.pooler"}, SENTENCE: {"sentence"}}.get(pooling, set())
