"""Predictions on the dev files, shared among the ranks so that each example counts once."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.data.tokens import Sequences, example_lengths
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.model.heads import HEADS
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.corpus import Corpus, Tokeniser
from minbert_fast.training.engines.deepspeed.engine import Engine
from minbert_fast.training.ranks import Ranks

_ROWS_PER_LOSS = 1024


class Evaluator:
    def __init__(
        self, corpus: Corpus, model: MultitaskModel, tokeniser: Tokeniser, ranks: Ranks
    ) -> None:
        self.dev, self.specs, self.ranks = corpus.dev, model.specs, ranks
        self.inputs = {
            task: tokeniser.inputs(corpus.dev[task], HEADS[spec.head].separate)
            for task, spec in model.specs.items()
        }

    def rows(self, limit: int | None = None) -> dict[str, np.ndarray]:
        """Each task's dev rows: all, or the same random `limit` every time."""
        return {
            task: np.sort(np.random.default_rng(0).permutation(len(examples))[:limit])
            for task, examples in self.dev.items()
        }

    def __call__(
        self, engine: Engine, limit: int | None, on_batch: Callable[[int], None]
    ) -> dict[str, Outcome]:
        """`on_batch` gets the number of examples just done."""
        return {
            task: self._predict(engine, task, rows, on_batch)
            for task, rows in self.rows(limit).items()
        }

    def _predict(
        self, engine: Engine, task: str, rows: np.ndarray, on_batch: Callable[[int], None]
    ) -> Outcome:
        inputs, ranks, loss = self.inputs[task], self.ranks, self.specs[task].build_loss()
        lengths = example_lengths(inputs)
        batches = by_token_budget(rows, lengths, BATCH_TOKENS[ranks.device.type])
        # Under ZeRO-3 every forward pass needs all ranks, so the last round may hold empty batches.
        batches += [rows[:0]] * (-len(batches) % ranks.count)
        outputs = torch.zeros(len(lengths), loss.outputs, device=ranks.device)
        for start in range(0, len(batches), ranks.count):
            mine = batches[start + ranks.rank]
            batch = [each.take(mine) for each in inputs]
            outputs[torch.from_numpy(mine)] = engine.infer(partial(_outputs, task, batch)).float()
            on_batch(sum(map(len, batches[start : start + ranks.count])))
        outputs, labels = ranks.sum(outputs).cpu()[rows], self.dev[task].labels[rows]
        targets = torch.from_numpy(labels).float().split(_ROWS_PER_LOSS)
        losses = torch.cat(list(map(loss, outputs.split(_ROWS_PER_LOSS), targets)))
        predictions = loss.predict(outputs).double().numpy()
        return Outcome(self.specs[task].task.metric, labels, predictions, losses.double().numpy())


def _outputs(task: str, inputs: list[Sequences], model: MultitaskModel) -> torch.Tensor:
    return model.outputs(task, inputs)
