"""Groups a text's tokens into the words and marks that each get a tag, at their first token.

For BERT these are the tokenizer's own words. Others keep "Paris," together, which is split here.
"""

import unicodedata
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minbert_fast.data.windows import Pieces


class Units(NamedTuple):
    tokens: np.ndarray  # Each one's first.
    bounds: np.ndarray  # [units, 2], in characters.


def units_of(text: str, pieces: Pieces) -> Units:
    tokens: list[int] = []
    bounds: list[list[int]] = []
    last_word = None
    for token, (start, end) in enumerate(pieces.offsets.tolist()):
        while start < end and text[start].isspace():
            start += 1
        if start == end:  # A token of spaces, or of the mark for one.
            continue
        # A tokenizer that strips accents leaves them out of its offsets.
        while end < len(text) and unicodedata.category(text[end]).startswith("M"):
            end += 1
        word = pieces.word_numbers[token]
        is_same_word = word == last_word and not _is_a_border(text[start - 1], text[start])
        if bounds and (start < bounds[-1][1] or is_same_word):  # Bytes may share a character.
            bounds[-1][1] = max(bounds[-1][1], end)
        else:
            tokens.append(token)
            bounds.append([start, end])
        last_word = word
    return Units(np.array(tokens, np.int64), np.array(bounds, np.int32).reshape(-1, 2))


def _is_a_border(before: str, after: str) -> bool:
    return before.isspace() or _stands_alone(before) or _stands_alone(after)


@lru_cache(4096)
def _stands_alone(character: str) -> bool:
    if character.isascii():
        return character.isprintable() and not character.isalnum()
    is_ideograph = unicodedata.name(character, "").startswith("CJK")
    return is_ideograph or unicodedata.category(character).startswith("P")
