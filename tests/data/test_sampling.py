from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.data.sampling import SAMPLERS, by_token_budget, share_out, shuffled_batches

SIZES, BATCHES = np.array([100, 1600, 300]), np.array([10, 160, 30])
LENGTHS = st.lists(st.integers(2, 512), min_size=1, max_size=70).map(np.array)


def order(sampler, steps, weights=(1, 1, 1)):
    return SAMPLERS[sampler](SIZES, BATCHES, np.array(weights), steps, np.random.default_rng(0))


def test_round_robin_takes_turns():
    assert order("round-robin", 7).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert np.bincount(order("round-robin", 40, (1, 2, 1))).tolist() == [10, 20, 10]


def test_a_proportional_epoch_is_one_pass_over_each_task():
    first, second = order("proportional", 400).reshape(2, -1)
    assert np.bincount(first).tolist() == np.bincount(second).tolist() == [10, 160, 30]
    assert (first != second).any()
    assert np.bincount(order("proportional", 220, (3, 1, 1))).tolist() == [30, 160, 30]


def test_annealed_shares_go_from_size_to_its_fifth_root():
    tasks = order("annealed", 1_000_000)
    for part, shares in (
        (tasks[:10_000], [0.050, 0.800, 0.150]),
        (tasks[495_000:505_000], [0.122, 0.643, 0.235]),  # Sizes to the power 0.6.
        (tasks[-10_000:], [0.251, 0.437, 0.312]),
    ):
        assert np.bincount(part) / len(part) == pytest.approx(shares, abs=0.015)


def test_annealed_weights_multiply_the_share():
    tasks = order("annealed", 1_000_000, (16, 1, 1))[:10_000]
    assert np.bincount(tasks) / len(tasks) == pytest.approx([16 / 35, 16 / 35, 3 / 35], abs=0.015)


@given(st.integers(1, 60), st.integers(1, 20))
def test_each_pass_holds_every_row_once(count, batch_size):
    rows = np.arange(count) * 2
    batches = shuffled_batches(rows, batch_size, np.random.default_rng(0))
    for _ in range(2):
        one_pass = list(islice(batches, -(-count // batch_size)))
        assert sorted(np.concatenate(one_pass)) == rows.tolist()
        assert max(map(len, one_pass)) <= batch_size


def test_oversampling_evens_out_the_classes():
    classes = np.repeat([0, 1, 4], [80, 3, 7])
    rows = next(shuffled_batches(np.arange(90), 90, np.random.default_rng(0), classes))
    assert np.bincount(classes[rows]).tolist() == [30, 30, 0, 0, 30]
    assert np.bincount(rows, minlength=90)[80:83].tolist() == [10, 10, 10]


@given(LENGTHS, st.integers(1, 8))
def test_shares_hold_every_row_and_near_equal_tokens(lengths, parts):
    shares = share_out(np.arange(len(lengths)), lengths, parts)
    assert sorted(np.concatenate(shares)) == list(range(len(lengths)))
    assert np.ptp([len(share) for share in shares]) <= 1
    assert np.ptp([lengths[share].sum() for share in shares]) <= lengths.max()


@given(LENGTHS, st.integers(1, 2000))
def test_token_budget_keeps_the_order(lengths, budget):
    batches = by_token_budget(np.arange(len(lengths)), lengths, budget)
    assert np.concatenate(batches).tolist() == list(range(len(lengths)))
    assert all(lengths[batch[1:]].sum() < budget for batch in batches)


def test_one_long_text_among_short_ones_cannot_be_padded_without_bound():
    lengths = np.array([5] * 300 + [500] + [5] * 300)
    batches = by_token_budget(np.arange(601), lengths, 4096)
    assert np.concatenate(batches).tolist() == list(range(601))
    assert max(len(batch) * lengths[batch].max() for batch in batches) <= 4 * 4096
