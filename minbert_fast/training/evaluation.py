"""Predictions on the dev files, shared among the ranks so that each example counts once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minbert_fast.kinds.head import Model
from minbert_fast.kinds.metrics import Outcome, Outcomes
from minbert_fast.kinds.retrieval.head import RetrievalHead
from minbert_fast.settings.schema import Settings
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.engine import Engine
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.sweeping import Rounds, sweep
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
        self._tokeniser = tokeniser
        self.first_outcomes: dict[str, Outcome] = {}  # Those of step 0 that are known already.
        self.encoded = {
            task: tokeniser.for_head(spec, corpus.dev[task]) for task, spec in model.specs.items()
        }

    def rows(self, limit: int | None = None) -> dict[str, np.ndarray]:
        """Each task's dev rows: all, or the same random `limit` every time."""
        return {
            task: np.sort(np.random.default_rng(0).permutation(len(examples))[:limit])
            for task, examples in self.dev.items()
        }

    def work(self, limit: int | None) -> int:
        """The examples and documents that one call goes through."""
        return sum(
            len(rows) + len(self.dev[x].documents or ()) for x, rows in self.rows(limit).items()
        )

    def __call__(
        self, engine: Engine, step: int, limit: int | None, on_batch: Callable[[int], None]
    ) -> dict[str, Outcome]:
        """`on_batch` gets the number of examples just done."""
        known = {} if step else self.first_outcomes
        return {
            task: known[task].take(rows)
            if task in known
            else self._predict(engine, task, rows, on_batch)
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
        if (documents := self.dev[task].documents) is not None:
            assert isinstance(spec, RetrievalHead)
            run = partial(
                sweep, compute=spec.outputs, infer=engine.infer, ranks=ranks, on_batch=on_batch
            )
            with engine.between_steps():
                return spec.searched(encoded.take(rows), documents, self._tokeniser, run)
        rounds = Rounds(encoded, rows, ranks)
        own = spec.evaluate(
            rounds.mine(on_batch), lambda x: engine.infer(partial(spec.outputs, batch=x))
        )
        whole = Outcome.joined([Outcome(own.metric, *part) for part in ranks.gather(own.columns)])
        return whole.take(rounds.order)
