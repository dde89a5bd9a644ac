"""One training step, from its rows to its update. It needs none of the settings' packages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.sampling import in_alternate_orders, share_out, shuffled_batches
from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import ENCODER, MultitaskModel
from minbert_fast.training.engines.engine import Engine, Share, StepResult
from minbert_fast.training.objectives import BothOrders, Objective, OfVectors
from minbert_fast.training.ranks import Ranks

MOST_TOKENS = 8192  # ModernBERT-base keeps 5 GiB of activations for so many, in fp32.
_MOST_TOKENS_UNCACHED = 32 * 512  # Splitting a step that compares vectors costs a second pass.


@dataclass(frozen=True)
class Source:
    """An objective, and how a stage draws from it."""

    objective: Objective
    loss_weight: float = 1.0
    sampling_weight: float = 1.0
    balanced_classes: np.ndarray | None = None

    def batches(self, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        rows = self.objective.rows
        batches = shuffled_batches(rows, self.rows_in(batch_size), rng, self.balanced_classes)
        if isinstance(self.objective, BothOrders):
            return in_alternate_orders(batches, len(rows))
        return batches

    def rows_in(self, batch_size: int) -> int:
        return math.ceil(batch_size / self.objective.examples_a_row)

    def steps_a_pass(self, batch_size: int) -> int:
        return math.ceil(len(self.objective.rows) / self.rows_in(batch_size))

    @property
    def modules(self) -> set[str]:
        return {ENCODER, *self.objective.extra_modules}


@dataclass(frozen=True)
class _Share:
    source: Source
    part: np.ndarray
    rows: np.ndarray
    step: int

    def loss(self, model: MultitaskModel) -> Tensor:
        return self._weighted(self.source.objective.loss(model, self.part, self.rows, self.step))

    def fixed_loss(self, model: MultitaskModel) -> Fixed | None:
        is_whole_step = len(self.part) == len(self.rows)
        loss = self.source.objective.fixed_loss(model, self.rows) if is_whole_step else None
        if loss is None:
            return None
        return loss._replace(compute=lambda *inputs: self._weighted(loss.compute(*inputs)))

    def _weighted(self, loss: Tensor) -> Tensor:
        return loss if self.source.loss_weight == 1 else self.source.loss_weight * loss


@dataclass(frozen=True)
class _CachedShare:
    """The loss's gradient to a part's vectors is known, so the part needs none of the others in
    memory (Gao et al., 2021)."""

    objective: OfVectors
    part: np.ndarray
    gradient: Tensor
    value: Tensor  # Its share of the step's loss.

    def loss(self, model: MultitaskModel) -> Tensor:
        vectors = self.objective.vectors(model, self.part)
        stand_in = (vectors * self.gradient.to(vectors.device, non_blocking=True)).sum()
        return stand_in - stand_in.detach() + self.value

    def fixed_loss(self, model: MultitaskModel) -> None:
        return None


@dataclass(frozen=True)
class Stepper:
    ranks: Ranks
    seed: int = 0
    accumulation: int = 1
    splits_long_batches: bool = False  # Into as many micro-batches as keep each near MOST_TOKENS.
    may_split: bool = False  # Whether the engine takes any number of micro-batches.

    def __call__(
        self, engine: Engine, step: int, source: Source, rows: np.ndarray, lr: float
    ) -> StepResult:
        rank, count = self.ranks.rank, self.ranks.count
        # Seeded by step and rank, so a resumed run draws the same dropout with no saved state.
        seed = int(np.random.SeedSequence([self.seed, step, rank]).generate_state(1)[0])
        objective = source.objective
        parts = share_out(rows, objective.lengths, count * self._micro_batches(objective, rows))
        shares: Sequence[Share] = [_Share(source, part, rows, step) for part in parts[rank::count]]
        if isinstance(objective, OfVectors) and len(parts) > 1:
            self._seed(seed)  # Both passes must draw the same dropout.
            shares = self._cached(engine, objective, parts, source.loss_weight)
        self._seed(seed)
        return engine.step(shares, source.modules, lr)

    def _seed(self, seed: int) -> None:
        """`torch.manual_seed` notes a traceback for each kind of device that is not in use, which
        takes a tenth of a replayed step."""
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def _micro_batches(self, objective: Objective, rows: np.ndarray) -> int:
        if self.splits_long_batches and not objective.compares_rows:
            most_tokens = MOST_TOKENS
        elif self.may_split and isinstance(objective, OfVectors):
            most_tokens = _MOST_TOKENS_UNCACHED
        else:
            return self.accumulation
        needed = math.ceil(objective.lengths[rows].sum() / (self.ranks.count * most_tokens))
        return max(self.accumulation, min(needed, len(rows)))

    def _cached(
        self, engine: Engine, objective: OfVectors, parts: list[np.ndarray], weight: float
    ) -> list[_CachedShare]:
        def in_training(model: MultitaskModel, part: np.ndarray) -> Tensor:
            return objective.vectors(model.train(), part)

        by_rank = [parts[rank :: self.ranks.count] for rank in range(self.ranks.count)]
        mine = by_rank[self.ranks.rank]
        found = self.ranks.gather([engine.infer(partial(in_training, part=x)).cpu() for x in mine])
        vectors = [each.requires_grad_() for each in chain(*found)]
        loss = weight * objective.of_vectors(vectors, list(chain(*by_rank)))
        gradients = torch.autograd.grad(loss, found[self.ranks.rank])
        value = loss.detach() / len(parts)
        return [_CachedShare(objective, *each, value) for each in zip(mine, gradients, strict=True)]
