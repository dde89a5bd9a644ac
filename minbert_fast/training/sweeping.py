"""Runs many examples through a model without gradients, shared among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.kinds.head import Encoded, Model
from minbert_fast.training.engines.engine import Computation, Setup
from minbert_fast.training.ranks import Ranks

OnBatch = Callable[[int], None]  # It gets the number of examples just done.
Infer = Callable[[Computation], Tensor]


class Rounds:
    """In each, every rank takes one batch. Under ZeRO-3 every forward pass needs all ranks, so the
    last round may hold empty batches."""

    def __init__(self, encoded: Encoded, rows: np.ndarray, ranks: Ranks) -> None:
        self._encoded, self._ranks = encoded, ranks
        self._batches = by_token_budget(rows, encoded.lengths, BATCH_TOKENS[ranks.device.type])
        self._batches += [rows[:0]] * (-len(self._batches) % ranks.count)

    def mine(self, on_batch: OnBatch) -> Iterator[Encoded]:
        batches, count = self._batches, self._ranks.count
        for start in range(0, len(batches), count):
            yield self._encoded.take(batches[start + self._ranks.rank])
            on_batch(sum(map(len, batches[start : start + count])))

    @property
    def order(self) -> np.ndarray:
        """Puts the results of one rank after another back in the order of the rows."""
        count = self._ranks.count
        return np.concatenate(
            [x for rank in range(count) for x in self._batches[rank::count]]
        ).argsort()


def sweep(
    encoded: Encoded,
    compute: Callable[..., Tensor],
    infer: Infer,
    ranks: Ranks,
    on_batch: OnBatch,
) -> Tensor:
    """Every rank gets all of the results, along whose first axis the examples run. `compute` takes
    the model and a `batch`."""
    rounds = Rounds(encoded, np.arange(len(encoded.lengths)), ranks)
    own = [infer(partial(compute, batch=x)).float().cpu() for x in rounds.mine(on_batch)]
    return torch.cat(ranks.gather(torch.cat(own)))[rounds.order]


@contextmanager
def standing_still(model: Model, setup: Setup, ranks: Ranks) -> Iterator[Infer]:
    """For a model that no engine holds."""

    @torch.no_grad()
    def infer(computation: Computation) -> Tensor:
        with setup.in_precision(ranks.device):
            return computation(model)

    model.eval().to(ranks.device)
    try:
        yield infer
    finally:
        model.cpu()
