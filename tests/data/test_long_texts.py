import random
import tracemalloc

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.data import long_texts
from minbert_fast.data.shortening import shortened
from minbert_fast.data.tokenising import tokenise
from minbert_fast.training.storage import fingerprints
from tests.data.files import read_as

WORDS = [
    *("a", "man", "onion", "don't", "[SEP]", "</s>", "e\u0301", "好", "x" * 150),
    "?!",
    " " * 90,
]


@pytest.fixture(scope="module", params=["tiny_bert", "tiny_roberta"])
def tokenizer(request):
    return transformers.AutoTokenizer.from_pretrained(request.getfixturevalue(request.param))


def document(chance):
    words = chance.sample(WORDS, chance.randint(1, len(WORDS)))
    text = chance.choice([" ", " ", ""]).join(chance.choices(words, k=chance.choice([3, 60, 400])))
    return text[: chance.randint(400, 1200)]  # A stock pair costs the product of its lengths.


@given(st.integers(), st.integers(1, 2), st.integers(14, 33))
@pytest.mark.slow
def test_cutting_a_text_first_keeps_its_tokens(tokenizer, seed, texts, limit):
    chance = random.Random(seed)
    columns = [[document(chance) for _ in range(6)] for _ in range(texts)]
    ours = tokenise(tokenizer, columns, limit)
    stock = tokenizer(*columns, truncation=True, max_length=limit, return_token_type_ids=True)
    assert ours.ids.tolist() == np.concatenate(stock.input_ids).tolist()
    assert ours.types.tolist() == np.concatenate(stock.token_type_ids).tolist()
    assert ours.cut.tolist() == [len(ids) > limit for ids in tokenizer(*columns).input_ids]


def test_only_the_start_of_a_long_text_is_tokenised(tokenizer):
    ((start,),) = shortened(tokenizer, [["a man is slicing an onion " * 4000]], 64)
    assert len(start) < 1000


def test_long_texts_are_kept_whole_and_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(long_texts, "_BYTES_IN_MEMORY", 1000)
    texts = [f"{n % 490} {'wörd ' * 4000}end" for n in range(500)]
    (path := tmp_path / "long.csv").write_text("text,label\n" + "".join(f"{x},1\n" for x in texts))
    tracemalloc.start()
    examples = read_as(path, "sst")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < path.stat().st_size / 3
    assert list(map(str, examples.texts[0])) == texts
    assert (
        examples.take(np.arange(490)).lines_also_in(examples.take(np.arange(490, 500))).count == 10
    )
    assert fingerprints.of_examples(examples, False) == fingerprints.of([[texts], [1.0] * 500])
