"""Cuts long texts before they are tokenised, where that cannot change the tokens that are kept.

A tokenizer splits a text into words and encodes each alone. So all but the last words of a text's
start have the tokens that they have in the whole text.
"""

from bisect import bisect_left
from typing import Any

_CHARACTERS_PER_TOKEN = 6  # A first guess, which grows until it is enough.
_UNSURE_WORDS = 8  # A cut may fall inside a word, or inside a special token of several.


def shortened(tokenizer: Any, columns: list[list[str]], max_length: int) -> list[list[str]]:
    """For a tokenizer of the `tokenizers` library that truncates on the right."""
    long = 2 * _CHARACTERS_PER_TOKEN * max_length
    rows = sorted({row for each in columns for row, text in enumerate(each) if len(text) > long})
    if not rows:
        return columns
    whole = [[column[row] for row in rows] for column in columns]
    if len(columns) == 1:
        starts = [_starts(tokenizer, whole[0], [max_length] * len(rows))]
    else:
        starts = _starts_of_pairs(tokenizer, list(zip(*whole, strict=True)), max_length, long)
    columns = [list(column) for column in columns]
    for column, texts in zip(columns, starts, strict=True):
        for row, text in zip(rows, texts, strict=True):
            column[row] = text
    return columns


def _starts_of_pairs(
    tokenizer: Any, pairs: list[tuple[str, ...]], max_length: int, long: int
) -> list[list[str]]:
    """The longer text of a pair keeps an odd last token, so it must stay the longer."""
    are_swapped = [_is_first_longer(tokenizer, first, second, long) for first, second in pairs]
    shorter = [pair[swap] for pair, swap in zip(pairs, are_swapped, strict=True)]
    longer = [pair[not swap] for pair, swap in zip(pairs, are_swapped, strict=True)]
    limits = [max_length] * len(pairs)
    cut = _starts(tokenizer, shorter, limits)
    shorter = [start if len(x) > long else x for x, start in zip(shorter, cut, strict=True)]
    needs = [max(max_length, len(each)) for each in _encode(tokenizer, shorter)]
    sides = zip(shorter, _starts(tokenizer, longer, needs), are_swapped, strict=True)
    ordered = [(b, a) if swap else (a, b) for a, b, swap in sides]
    return [list(column) for column in zip(*ordered, strict=True)]


def _is_first_longer(tokenizer: Any, first: str, second: str, long: int) -> bool:
    if min(len(first), len(second)) <= long:  # That one stays whole, so the order keeps itself.
        return len(first) > len(second)
    first_tokens, second_tokens = _encode(tokenizer, [first, second])
    return len(first_tokens) > len(second_tokens)


def _starts(tokenizer: Any, texts: list[str], needs: list[int]) -> list[str]:
    """Of each text, a start with more sure tokens than it needs, or else all of it."""
    starts, pending, per_token = list(texts), list(range(len(texts))), _CHARACTERS_PER_TOKEN
    while pending := [row for row in pending if len(texts[row]) > per_token * needs[row]]:
        tried = {row: texts[row][: per_token * needs[row]] for row in pending}
        encodings = _encode(tokenizer, list(tried.values()))
        pending, per_token = [], 2 * per_token
        for (row, start), encoding in zip(tried.items(), encodings, strict=True):
            words = encoding.word_ids
            if words and bisect_left(words, words[-1] - _UNSURE_WORDS) > needs[row]:
                starts[row] = start
            else:
                pending.append(row)
    return starts


def _encode(tokenizer: Any, texts: list[str]) -> list[Any]:
    tokenizer("", truncation=False)  # Each call leaves its settings in the back end.
    return tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
