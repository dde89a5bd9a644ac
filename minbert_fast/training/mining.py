"""Finds hard negatives: the documents that the starting model wrongly puts nearest to a query."""

from functools import partial

import numpy as np

from minbert_fast.data.examples import Examples
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.kinds.head import Model
from minbert_fast.kinds.retrieval.head import RetrievalHead
from minbert_fast.progress import Display
from minbert_fast.training.engines.engine import Setup
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.sweeping import standing_still, sweep

_SEARCHED = 200
# One that is about as near as a relevant one is often relevant too, though nobody has judged it
# (Moreira et al., 2024).
_MOST_OF_A_RELEVANT = 0.95


def mined(
    task: str,
    examples: Examples,
    count: int,
    model: Model,
    tokeniser: Tokeniser,
    setup: Setup,
    ranks: Ranks,
) -> list[list[int]]:
    """For each query, the places of up to `count` documents. Every rank calls it."""
    spec, documents = model.specs[task], examples.documents
    assert isinstance(spec, RetrievalHead) and documents is not None
    bar = Display(ranks.is_first).bar("mining", len(examples) + len(documents))
    with bar as shown, standing_still(model, setup, ranks) as infer:
        run = partial(sweep, compute=spec.outputs, infer=infer, ranks=ranks, on_batch=shown.advance)
        queries = spec.encode(tokeniser, examples.texts, None)
        found = spec.search(queries, documents, tokeniser, run, _SEARCHED)
    keys, negatives = np.array(documents.keys), []
    for label, places, cosines in zip(examples.labels, *found, strict=True):
        judged = {keys[documents.places[each["document"]]]: each["grade"] for each in label}
        grades = np.array([judged.get(key, np.nan) for key in keys[places]])
        ceiling = _MOST_OF_A_RELEVANT * cosines[grades > 0].max() if (grades > 0).any() else np.inf
        negatives.append(places[np.isnan(grades) & (cosines < ceiling)][:count].tolist())
    return negatives
