"""Finds hard negatives: the documents that the starting model wrongly puts nearest to a query."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from minbert_fast.data.documents import Documents
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.kinds.head import Model
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.retrieval.head import RetrievalHead
from minbert_fast.kinds.retrieval.kind import DEPTH
from minbert_fast.model.neighbours import Neighbours
from minbert_fast.progress import Display
from minbert_fast.training.engines.engine import Setup
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.sweeping import standing_still, sweep

_SEARCHED = 200
# One that is about as near as a relevant one is often relevant too, though nobody has judged it
# (Moreira et al., 2024).
_MOST_OF_A_RELEVANT = 0.95


class Miner:
    """Every rank calls it. A pass over the corpus is the cost, so dev's queries share it."""

    def __init__(
        self,
        model: Model,
        tokeniser: Tokeniser,
        dev: Mapping[str, Examples],
        setup: Setup,
        ranks: Ranks,
        takes_int8: bool,
    ) -> None:
        self._model, self._tokeniser, self._dev = model, tokeniser, dev
        self._setup, self._ranks, self._takes_int8 = setup, ranks, takes_int8
        self._on_dev: dict[str, Outcome] = {}

    def __call__(self, task: str, examples: Examples, count: int) -> list[list[int]]:
        """For each query, the places of up to `count` documents."""
        spec, documents, dev = self._model.specs[task], examples.documents, self._dev[task]
        assert isinstance(spec, RetrievalHead) and documents is not None
        of_dev = dev.texts[0] if documents.is_like(dev.documents) else []
        rows, cosines = self._search(spec, [*examples.texts[0], *of_dev], documents)
        own = len(examples)
        if len(of_dev):
            found = Neighbours(rows[own:, :DEPTH], cosines[own:, :DEPTH])
            self._on_dev[task] = spec.scored(dev.labels, found, documents)
        return _negatives(examples, documents, Neighbours(rows[:own], cosines[:own]), count)

    def first_outcomes(self, precision: str) -> dict[str, Outcome]:
        """The starting model's on dev, where they hold for a run in that precision."""
        return self._on_dev if self._takes_int8 == (precision == "int8") else {}

    def _search(self, spec: RetrievalHead, texts: list[Text], documents: Documents) -> Neighbours:
        model, ranks = self._model, self._ranks
        with (
            Display(ranks.is_first).bar("mining", len(texts) + len(documents)) as bar,
            standing_still(model, self._setup, ranks) as infer,
            model.while_frozen(torch.int8) if self._takes_int8 else nullcontext(),
        ):
            run = partial(
                sweep, compute=spec.outputs, infer=infer, ranks=ranks, on_batch=bar.advance
            )
            queries = spec.encode(self._tokeniser, [texts], None)
            return spec.search(queries, documents, self._tokeniser, run, _SEARCHED)


def _negatives(
    examples: Examples, documents: Documents, found: Neighbours, count: int
) -> list[list[int]]:
    keys, negatives = np.array(documents.keys), []
    for label, places, cosines in zip(examples.labels, *found, strict=True):
        judged = {keys[documents.places[each["document"]]]: each["grade"] for each in label}
        grades = np.array([judged.get(key, np.nan) for key in keys[places]])
        ceiling = _MOST_OF_A_RELEVANT * cosines[grades > 0].max() if (grades > 0).any() else np.inf
        negatives.append(places[np.isnan(grades) & (cosines < ceiling)][:count].tolist())
    return negatives
