import numpy as np
import pytest
import transformers

from minbert_fast.data import cache
from minbert_fast.data.tokenising import tokenise

COLUMNS = [["a man", "a man is slicing an onion"], ["a dog", "a"]]


@pytest.fixture
def cached(tiny_bert, tmp_path, monkeypatch):
    """Checks the result. Returns whether it came from the cache, and the notes."""
    calls, usual = [], transformers.AutoTokenizer.from_pretrained(tiny_bert)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SMALLEST", 1)
    monkeypatch.setattr(cache, "tokenise", lambda *given: calls.append(1) or tokenise(*given))

    def cached(columns=COLUMNS, max_length=8, tokenizer=usual):
        calls.clear()
        found = cache.cached_tokenise(tokenizer, columns, max_length, (notes := []).append)
        np.testing.assert_equal(vars(found), vars(tokenise(tokenizer, columns, max_length)))
        return not calls, notes

    return cached


def test_the_key_is_the_content_the_length_and_the_tokenizer(cached, tiny_bert):
    grown = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    grown.add_tokens(["a man"])
    changes = [{}, {"columns": COLUMNS[::-1]}, {"max_length": 9}, {"tokenizer": grown}]
    for is_hit in (False, True):
        assert [cached(**change) for change in changes] == [(is_hit, [])] * 4


def test_a_damaged_entry_is_replaced(cached, tmp_path):
    cached()
    (entry,) = tmp_path.glob("cache/*/*")
    entry.write_bytes(entry.read_bytes()[:300])
    assert "tokenised again" in cached()[1][0] and cached() == (True, [])


def test_a_cache_that_cannot_be_written_gets_a_note(cached, tmp_path):
    (tmp_path / "cache").touch()
    assert "cannot keep tokens" in cached()[1][0]


def test_old_entries_make_room(cached, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 1)
    assert [cached(max_length=length)[0] for length in (8, 8, 9, 8)] == [False, True, False, False]
