"""Fits heads to the vectors of an encoder that stands still: before the first step, and after the
last. Every rank makes the same calls, while no engine holds the model."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.examples import Examples
from minbert_fast.data.sampling import places_within
from minbert_fast.kinds.head import Encoded, Fit, Frozen, Model
from minbert_fast.kinds.kind import Kind
from minbert_fast.settings.schema import Settings
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.engine import Setup
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.start import Start
from minbert_fast.training.sweeping import OnBatch, standing_still, sweep
from minbert_fast.training.tokeniser import RunTokeniser

# The first fit is only a start, so in a large file it takes a sample.
_FEWEST_ROWS, _ROWS_A_CLASS, _MOST_ROWS = 2000, 40, 10_000
_FEWEST_OF_A_CLASS = 5


@dataclass
class HeadFits:
    settings: Settings
    corpus: Corpus
    model: Model
    tokeniser: RunTokeniser
    setup: Setup
    ranks: Ranks
    start: Start

    def __post_init__(self) -> None:
        self.learnt_dev: list[str] = []  # The tasks that `refit` has taken.
        self.first = self._fits(is_first=True) if self.settings.fit_heads else {}
        if self.settings.fit_heads:
            for name, spec in self.model.specs.items():
                is_left = name not in self.first | self.start.kept and not spec.compares_vectors
                if is_left and spec.fits_frozen_vectors:
                    self.corpus.notes.append(
                        f"{name}'s head cannot be fitted to frozen vectors, so it starts at random"
                    )

    @property
    def has_trained_head(self) -> bool:
        """Whether any head has learnt something before the first step."""
        compares = self.model.sentence and any(
            x.compares_vectors for x in self.model.specs.values()
        )
        is_stock = any(spec.starts_trained for spec in self.model.specs.values())
        return bool(self.first or self.start.kept or compares or is_stock)

    def samples(self) -> dict[str, Examples]:
        tasks, train = self.corpus.tasks, self.corpus.train
        return {name: _sample(train[name], tasks[name].kind) for name in self.first}

    def fit_first(self, samples: dict[str, Examples], on_batch: OnBatch) -> dict[str, Tensor]:
        """Returns the weights that training should start from, in place of the fitted ones."""
        softened: dict[str, Tensor] = {}
        for name, examples in samples.items():
            frozen = self._fit(name, self.first[name], examples, on_batch)
            if name not in self.start.kept:
                own = self.model.specs[name].softened(self.model.heads[name], frozen)
                softened |= {f"heads.{name}.{key}": tensor for key, tensor in own.items()}
        return softened

    def whole_files(self, model_step: int) -> dict[str, Examples]:
        """For `refit`: train and dev together, of each task that it takes."""
        corpus, specs = self.corpus, self.model.specs
        return {
            name: corpus.train[name].followed_by(corpus.dev[name])
            for name in (self._fits(is_first=False) if self.settings.refit else ())
            # A new fit on a trained encoder would move the probabilities from under a threshold.
            if name in corpus.set_aside and not (model_step and specs[name].decision)
        }

    def refit(self, files: dict[str, Examples], model_step: int, on_batch: OnBatch) -> None:
        fits = self._fits(is_first=False)
        for name, examples in files.items():
            # A trained encoder makes its own examples look easy, so only dev's can judge a fit.
            is_unseen = np.arange(len(examples)) >= len(self.corpus.train[name])
            self._fit(name, fits[name], examples, on_batch, is_unseen if model_step else None)
            self.learnt_dev.append(name)

    def _fits(self, is_first: bool) -> dict[str, Fit]:
        fits = {}
        for name, spec in self.model.specs.items():
            if kept := self.start.kept.get(name):
                fits[name] = kept.fit(spec)
            else:
                fits[name] = spec.frozen_fit(is_untrained=is_first)
        return {name: fit for name, fit in fits.items() if fit}

    def _fit(
        self,
        task: str,
        fit: Fit,
        examples: Examples,
        on_batch: OnBatch,
        is_unseen: np.ndarray | None = None,
    ) -> Frozen:
        spec, head = self.model.specs[task], self.model.eval().heads[task]
        weights = spec.example_weights(examples.labels, self.settings.active_tasks[task].choices())
        frozen = Frozen(
            self._vectors(task, examples, on_batch), examples.labels, weights, is_unseen
        )

        def fitted() -> dict[str, Tensor]:
            fit(head, frozen)
            return head.state_dict()

        head.load_state_dict(self.ranks.on_first(fitted))
        return frozen

    def _vectors(self, task: str, examples: Examples, on_batch: OnBatch) -> list[Tensor]:
        spec = self.model.specs[task]

        def pooled(model: Model, batch: Encoded) -> Tensor:
            return torch.stack(model.pool([(x, spec.vector_pooling) for x in batch.inputs]), dim=1)

        encoded = spec.encode(self.tokeniser, examples.texts, None)
        with standing_still(self.model, self.setup, self.ranks) as infer:
            vectors = sweep(encoded, pooled, infer, self.ranks, on_batch)
        return [each.contiguous() for each in vectors.unbind(1)]


def _sample(examples: Examples, kind: Kind) -> Examples:
    lots, strata = np.random.default_rng(0).permutation(len(examples)), kind.strata(examples.labels)
    if strata is None:
        return examples.take(np.flatnonzero(lots < _FEWEST_ROWS))
    count = np.clip(_ROWS_A_CLASS * len(np.unique(strata)), _FEWEST_ROWS, _MOST_ROWS)
    is_taken = (lots < count) | (places_within(strata, lots) < _FEWEST_OF_A_CLASS)
    return examples.take(np.flatnonzero(is_taken))
