"""One training step, from its rows to its update. It needs none of the settings' packages."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.sampling import share_out
from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import ENCODER, MultitaskModel
from minbert_fast.training.engines.engine import Engine, StepResult
from minbert_fast.training.objectives import Objective
from minbert_fast.training.ranks import Ranks

MOST_TOKENS = 8192  # ModernBERT-base keeps 5 GiB of activations for so many, in fp32.


@dataclass(frozen=True)
class Source:
    """An objective, and how a stage draws from it."""

    objective: Objective
    loss_weight: float = 1.0
    sampling_weight: float = 1.0
    balanced_classes: np.ndarray | None = None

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
class Stepper:
    ranks: Ranks
    seed: int = 0
    accumulation: int = 1
    splits_long_batches: bool = False  # Into as many micro-batches as keep each near MOST_TOKENS.

    def __call__(
        self, engine: Engine, step: int, source: Source, rows: np.ndarray, lr: float
    ) -> StepResult:
        rank, count = self.ranks.rank, self.ranks.count
        # Seeded by step and rank, so a resumed run draws the same dropout with no saved state.
        entropy = np.random.SeedSequence([self.seed, step, rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        lengths, micro_batches = source.objective.lengths, self.accumulation
        if self.splits_long_batches and not source.objective.compares_rows:
            needed = math.ceil(lengths[rows].sum() / (count * MOST_TOKENS))
            micro_batches = max(micro_batches, min(needed, len(rows)))
        parts = share_out(rows, lengths, count * micro_batches)
        shares = [_Share(source, part, rows, step) for part in parts[rank::count]]
        return engine.step(shares, source.modules, lr)
