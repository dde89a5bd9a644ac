import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.data.masking import Masker
from minbert_fast.data.tokenising import tokenise
from minbert_fast.data.tokens import Sequences
from minbert_fast.model.packing import pack
from tests.models import tiny_config


def sequences(lists):
    ids = np.array([token for each in lists for token in each], dtype=np.int32)
    return Sequences(ids, ids % 2, np.array([len(each) for each in lists]))


@given(st.lists(st.lists(st.integers(0, 99), min_size=1), min_size=1), st.data())
def test_packing_any_rows_lays_them_end_to_end(lists, data):
    rows = data.draw(st.lists(st.integers(0, len(lists) - 1)))
    packed = pack(sequences(lists).take(np.array(rows, dtype=np.int64)), tiny_config())
    assert packed.ids.tolist() == [token for row in rows for token in lists[row]]
    assert packed.types.tolist() == (packed.ids % 2).tolist()
    assert packed.positions.tolist() == [i for row in rows for i in range(len(lists[row]))]
    assert packed.packing.offsets.diff().tolist() == [len(lists[row]) for row in rows]


def test_pairs_are_tokenised_as_transformers_does_and_cuts_are_counted(tiny_bert):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    columns = ["a man", "a man is slicing an onion"], ["a dog", "how can i learn to swim"]
    ours = tokenise(tokenizer, columns, 9)
    stock = tokenizer(*columns, truncation=True, max_length=9)
    assert ours.ids.tolist() == [token for row in stock["input_ids"] for token in row]
    assert ours.types.tolist() == [kind for row in stock["token_type_ids"] for kind in row]
    assert (ours.lengths.tolist(), ours.cut.tolist()) == ([7, 9], [False, True])


def test_masking_follows_berts_recipe():
    texts = sequences([[2, *[7] * 40, 3]] * 1000)
    corrupted, chosen = Masker(0.15, 4, 10_000)(texts, [[row] for row in range(1000)])
    assert len(set(chosen)) == len(chosen) == 6000
    assert (texts.ids[chosen] == 7).all()
    assert (np.delete(corrupted.ids, chosen) == np.delete(texts.ids, chosen)).all()
    shares = [np.mean(corrupted.ids[chosen] == token) for token in (4, 7)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.015)


def test_masking_takes_one_word_of_a_short_text_and_none_of_an_empty_one():
    _, chosen = Masker(0.15, 4, 100)(sequences([[2, 3], [2, 7, 3]]), [[0], [1]])
    assert chosen.tolist() == [3]
