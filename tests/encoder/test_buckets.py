"""The sizes that batches are rounded up to, for graph replay."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.data.tokens import Sequences
from minbert_fast.encoder import buckets
from minbert_fast.model.packing import pack
from tests.models import tiny_config


@given(st.lists(st.one_of(st.integers(0, 512), st.sampled_from([1, 64, 128])), min_size=1))
def test_a_bucket_holds_its_batch_and_wastes_at_most_a_quarter(lengths):
    ids = np.ones(sum(lengths), np.int64)
    filled = buckets.filled(pack(Sequences(ids, ids, np.array(lengths)), tiny_config()))
    packing = filled.packing
    assert packing.lengths[: len(lengths)] == tuple(lengths)
    assert len(filled.ids) == packing.tokens <= max(64, 1.25 * sum(lengths))
    assert max(packing.lengths) <= packing.max_length


def test_an_epoch_of_sentences_needs_few_graphs():
    batches = np.random.default_rng(0).gamma(4, 6, (300, 32)).astype(int)
    packings = [buckets.filled_packing(lengths.tolist()) for lengths in batches]
    assert len({(each.tokens, len(each), each.max_length) for each in packings}) <= 8
