"""Fits a linear layer to fixed features, with a penalty that cross-validation chooses."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# From outputs [rows, outputs] to each row's loss.
Losses = Callable[[Tensor], Tensor]

# As scikit-learn's C, for features of length 1. They are tried in order, until one does worse.
_FREEDOMS = [0.03 * 3**power for power in range(11)]
_FOLDS = 5
_ROWS_TO_JUDGE = 800  # Folds beyond this many rows would change the choice little.
_ITERATIONS = 40
_BIAS_FEATURE = 10.0  # So large that the penalty all but spares the bias.


def fit_linear(
    features: Tensor, outputs: int, losses: Losses, judges: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """features: [rows, width]. Returns the weight [outputs, width] and the bias [outputs].

    `judges` marks the rows on which to choose the penalty, in place of folds.
    """
    centre = features.mean(0)
    centred = features - centre
    length = centred.square().sum(1).mean().sqrt().clamp(min=1e-6)
    axes = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors.float() / length
    problem = _Problem(F.pad(centred @ axes, (0, 1), value=_BIAS_FEATURE), outputs, losses)
    freedom, start = problem.validate(_folds(len(features)) if judges is None else judges[None])
    (solution,) = problem.solve(torch.ones(1, len(features)), freedom, start[None])
    weight = (axes @ solution[:-1]).T
    return weight, _BIAS_FEATURE * solution[-1] - weight @ centre


def _folds(rows: int) -> Tensor:
    folds = min(_FOLDS, rows, math.ceil(_ROWS_TO_JUDGE * _FOLDS / rows))
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order % _FOLDS == torch.arange(folds)[:, None]


class _Problem:
    """Over uncorrelated features, so that rescaling each one makes L-BFGS converge quickly."""

    def __init__(self, features: Tensor, outputs: int, losses: Losses) -> None:
        self.features, self.outputs, self.losses = features, outputs, losses

    def validate(self, is_held: Tensor) -> tuple[float, Tensor]:
        """The best freedom, and a solution near its own. is_held: [folds, rows]."""
        solutions = torch.zeros(len(is_held), self.features.shape[1], self.outputs)
        lowest, best = math.inf, (_FREEDOMS[0], solutions[0])
        for freedom in _FREEDOMS:
            solutions = self.solve(~is_held, freedom, solutions)
            held_loss = float((self._losses(solutions) * is_held).sum())
            if not held_loss < lowest * 1.002:  # The first few may be level.
                break
            if held_loss < lowest:
                lowest, best = held_loss, (freedom, solutions.mean(0))
        return best

    def solve(self, is_used: Tensor, freedom: float, start: Tensor) -> Tensor:
        """One solution [width, outputs] for each row of `is_used`, which is [solutions, rows]."""
        rows = len(self.features)
        curvatures = self.features.square().sum(0) / (4 * self.outputs) + 1 / freedom
        steps = (curvatures / rows).rsqrt()[:, None]
        scaled = (start / steps).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [scaled],
            max_iter=_ITERATIONS,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )

        @torch.enable_grad()
        def objective() -> Tensor:
            optimizer.zero_grad()
            solutions = scaled * steps
            penalty = solutions.square().sum() / (2 * freedom)
            total = ((self._losses(solutions) * is_used).sum() + penalty) / rows
            total.backward()
            return total.detach()

        optimizer.step(objective)
        return scaled.detach() * steps

    def _losses(self, solutions: Tensor) -> Tensor:
        return torch.stack([self.losses(self.features @ each) for each in solutions])
