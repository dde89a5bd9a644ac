"""Retrieval's objective: each query picks its document from among all of the step's."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.examples import Examples
from minbert_fast.kinds.retrieval.head import Prompted, RetrievalHead
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.objectives import OfVectors, pooling_modules
from minbert_fast.training.tokeniser import RunTokeniser

_NEGATIVES_A_ROW = 7  # A query with more gets more rows.


class Contrasting(OfVectors):
    """A row is a query, one of its relevant documents, and some of its negatives."""

    def __init__(
        self,
        spec: RetrievalHead,
        examples: Examples,
        tokeniser: RunTokeniser,
        mined: Sequence[Sequence[int]],
        scale: float,
    ) -> None:
        documents = examples.documents
        assert documents is not None
        self.name, self.extra_modules = spec.task.name, pooling_modules(spec.pooling)
        self._spec, self._scale, self._keys = spec, scale, np.array(documents.keys)
        self._relevant: list[np.ndarray] = []  # By query. A twin of a document has its key.
        askers, by_row = [], []
        for query, label in enumerate(examples.labels):
            relevant = [documents.places[each["document"]] for each in label if each["grade"]]
            given = [documents.places[each["document"]] for each in label if not each["grade"]]
            self._relevant.append(self._keys[relevant])
            rows = _rows(relevant, given, mined[query] if mined else ())
            by_row += rows
            askers += [query] * len(rows)
        # Only the documents that some row has are tokenised.
        used, places = np.unique(np.concatenate(by_row), return_inverse=True)
        self._keys, self._askers = self._keys[used], np.array(askers)
        self._documents_of = np.split(places, np.cumsum(list(map(len, by_row)))[:-1])
        self._queries = tokeniser.for_head(spec, examples)
        self._documents = spec.encode_documents(tokeniser, [documents[place] for place in used])
        tokeniser.note_cut_documents(documents.source, self._documents)
        sizes = self._documents.lengths
        self.lengths = self._queries.lengths[askers] + [sizes[x].sum() for x in self._documents_of]
        self.rows = np.arange(len(by_row))

    def vectors(self, model: MultitaskModel, rows: np.ndarray) -> Tensor:
        queries = self._queries.take(self._askers[rows])
        assert isinstance(queries, Prompted)
        return self._spec.vectors(model, [queries, self._documents.take(self._of(rows))])

    def of_vectors(self, vectors: Sequence[Tensor], parts: Sequence[np.ndarray]) -> Tensor:
        sides = [(each[: len(x)], each[len(x) :]) for each, x in zip(vectors, parts, strict=True)]
        queries, documents = (torch.cat(side) for side in zip(*sides, strict=True))
        rows = np.concatenate(parts)
        counts = np.array([len(self._documents_of[row]) for row in rows])
        own, keys = np.cumsum(counts) - counts, self._keys[self._of(rows)]
        is_known = np.array([np.isin(keys, self._relevant[x]) for x in self._askers[rows]])
        is_known[np.arange(len(rows)), own] = False
        hidden, targets = (
            torch.from_numpy(x).to(queries.device, non_blocking=True) for x in (is_known, own)
        )
        with torch.autocast(queries.device.type, enabled=False):  # 16 bits would blur the cosines.
            logits = self._scale * queries @ documents.T
        return F.cross_entropy(logits.masked_fill(hidden, -torch.inf), targets)

    def _of(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(self._documents_of[row] for row in rows)])


def _rows(relevant: list[int], given: list[int], mined: Sequence[int]) -> list[list[int]]:
    count = max(len(relevant), math.ceil(len(given) / _NEGATIVES_A_ROW))
    negatives = [*given, *mined]
    return [[relevant[row % len(relevant)], *negatives[row::count]] for row in range(count)]
