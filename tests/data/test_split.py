"""A split that keeps each class's share."""

import numpy as np
import pytest

from minbert_fast.data.examples import Examples
from minbert_fast.errors import InputError


def split(labels, texts=None, seed=0):
    labels = np.array(labels)
    texts = list(texts or map(str, range(len(labels))))
    return Examples("own.csv", [texts], labels, np.arange(len(labels))).split(0.1, seed, labels)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([10] * 7, [1] * 7), ([190, 10], [19, 1]), ([96, 3, 1], [9, 1, 0]), ([2, 1], [1, 0])],
)
def test_each_class_gives_its_share(sizes, expected):
    _, dev = split(np.repeat(range(len(sizes)), sizes))
    assert np.bincount(dev.labels, minlength=len(sizes)).tolist() == expected


@pytest.mark.parametrize("seed", range(30))
def test_no_row_and_no_class_is_lost_and_no_text_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    labels, texts = rng.geometric(0.12, 120), rng.integers(90, size=120).astype(str).tolist()
    train, dev = split(labels, texts, seed)
    assert sorted([*train.lines, *dev.lines]) == list(range(120))
    assert {*train.labels} == {*labels} and not {*train.texts[0]} & {*dev.texts[0]}


def test_one_example_a_class_needs_a_dev_file():
    with pytest.raises(InputError, match=r"no class has an example to spare for dev.*--dev"):
        split(range(20))
