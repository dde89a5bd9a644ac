"""Predictions on the dev files, shared among the ranks so that each example counts once."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.kinds.head import Encoded, Model
from minbert_fast.kinds.metrics import Outcome, Outcomes
from minbert_fast.settings.schema import Settings
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.engine import Engine
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.tokeniser import RunTokeniser


class Evaluator:
    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        model: Model,
        tokeniser: RunTokeniser,
        ranks: Ranks,
    ) -> None:
        # The tasks whose threshold dev chooses, each with the metric that it goes by.
        self._tuned = {
            name: task.threshold
            for name, task in settings.active_tasks.items()
            if isinstance(task.threshold, str)
        }
        self.dev, self.specs, self.ranks = corpus.dev, model.specs, ranks
        self.encoded = {
            task: tokeniser.for_head(spec, corpus.dev[task]) for task, spec in model.specs.items()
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

    def with_best_thresholds(self, outcomes: Outcomes) -> Outcomes:
        """The model's heads take those thresholds, too."""
        decided = dict(outcomes)
        for task, metric in self._tuned.items():
            self.specs[task] = spec = self.specs[task].tuned(outcomes[task], metric)
            decided[task] = spec.decided(outcomes[task])
        return decided

    def _predict(
        self, engine: Engine, task: str, rows: np.ndarray, on_batch: Callable[[int], None]
    ) -> Outcome:
        spec, encoded, ranks = self.specs[task], self.encoded[task], self.ranks
        batches = by_token_budget(rows, encoded.lengths, BATCH_TOKENS[ranks.device.type])
        # Under ZeRO-3 every forward pass needs all ranks, so the last round may hold empty batches.
        batches += [rows[:0]] * (-len(batches) % ranks.count)

        def mine() -> Iterator[Encoded]:
            for start in range(0, len(batches), ranks.count):
                yield encoded.take(batches[start + ranks.rank])
                on_batch(sum(map(len, batches[start : start + ranks.count])))

        own = spec.evaluate(mine(), lambda batch: engine.infer(partial(spec.outputs, batch=batch)))
        parts = ranks.gather(own.columns)
        by_rank = [batch for rank in range(ranks.count) for batch in batches[rank :: ranks.count]]
        whole = Outcome.joined([Outcome(own.metric, *part) for part in parts])
        return whole.take(np.concatenate(by_rank).argsort())
