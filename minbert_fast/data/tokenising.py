"""Turns texts into token arrays, at the tokenizer's speed and in bounded memory."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import numpy as np

from minbert_fast.data.long_texts import Text
from minbert_fast.data.shortening import shortened
from minbert_fast.data.tokens import Sequences, join
from minbert_fast.data.wording import Wording
from minbert_fast.errors import option

# For one call. The tokenizer's results are a hundred times larger than its input.
_CHARACTERS = 500_000
_PER_TEXT = 50  # What even an empty text costs, in characters.
_UNKNOWN_SHARE = 0.05  # Worth a note.


# A tokenizer keeps each call's settings, so only one thread may use it at a time.
ONE_AT_A_TIME = threading.Lock()
os.register_at_fork(
    before=ONE_AT_A_TIME.acquire,
    after_in_parent=ONE_AT_A_TIME.release,
    after_in_child=ONE_AT_A_TIME.release,
)


class Bare:
    """Marks a tokenizer that is nothing but the `tokenizers` library's."""


@dataclass
class Tokeniser:
    tokenizer: Any
    max_length: int
    wording: Wording = field(default=Wording(), kw_only=True)  # For the pooling `sentence`.

    def __call__(self, columns: Sequence[Sequence[Text]]) -> Sequences:
        return tokenise(self.tokenizer, columns, self.max_length)


def tokenise(tokenizer: Any, columns: Sequence[Sequence[Text]], max_length: int) -> Sequences:
    """One sequence for each row: `[CLS] a [SEP]`, or with two columns `[CLS] a [SEP] b [SEP]`."""
    encode = _by_back_end if has_plain_back_end(tokenizer) else _by_calling
    with ONE_AT_A_TIME:
        return join([encode(tokenizer, batch, max_length) for batch in batches(columns)])


def batches(columns: Sequence[Sequence[Text]]) -> Iterator[list[list[str]]]:
    if len(columns[0]) == 1:  # NumPy would take longer than the tokenizer.
        yield [[str(column[0])] for column in columns]
        return
    sizes = sum(np.fromiter(map(len, column), np.int64) + _PER_TEXT for column in columns)
    numbers = np.cumsum(sizes) // _CHARACTERS
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(numbers)]):
        yield [list(map(str, column[start:stop])) for column in columns]


def has_plain_back_end(tokenizer: Any) -> bool:
    """Whether the `tokenizers` library does all of its work, with no Python before it."""
    if isinstance(tokenizer, Bare):
        return True
    from transformers import PreTrainedTokenizerFast

    return isinstance(tokenizer, PreTrainedTokenizerFast) and all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, None)
        for name in ("__call__", "_encode_plus", "_batch_encode_plus")
    )


def unknown_token_notes(tokenizer: Any, inputs: Sequence[Sequences]) -> list[str]:
    unknown = tokenizer.unk_token_id
    markers = [each for each in tokenizer.all_special_ids if each != unknown]
    count = sum(np.count_nonzero(each.ids == unknown) for each in inputs)
    words = sum(np.isin(each.ids, markers, invert=True).sum() for each in inputs) if count else 0
    if count <= _UNKNOWN_SHARE * words:
        return []
    return [
        f"{count / words:.0%} of the tokens are {tokenizer.unk_token}, which tells the model "
        f"nothing; choose a {option('model')} for this language"
    ]


def _by_back_end(tokenizer: Any, columns: list[list[str]], max_length: int) -> Sequences:
    if tokenizer.truncation_side == "right":
        columns = shortened(tokenizer, columns, max_length)
    # This leaves its settings in the back end, which then skips the offsets and the lists.
    tokenizer("", truncation=True, max_length=max_length)
    rows = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(rows)
    # Each list is dropped as soon as it is copied. Kept, they would set off the garbage collector.
    ids, types = (each.ids for each in encodings), (each.type_ids for each in encodings)
    return _sequences(ids, types, [bool(each.overflowing) for each in encodings])


def _by_calling(tokenizer: Any, columns: list[list[str]], max_length: int) -> Sequences:
    def encode(texts: Sequence[Any], limit: int) -> Any:
        return tokenizer(*texts, truncation=True, max_length=limit, return_token_type_ids=True)

    def is_cut(row: int) -> bool:
        return len(encode([[x[row]] for x in columns], max_length + 1).input_ids[0]) > max_length

    encoded = encode(columns, max_length)
    cut = [len(ids) == max_length and is_cut(row) for row, ids in enumerate(encoded.input_ids)]
    return _sequences(encoded.input_ids, encoded.token_type_ids, cut)


def _sequences(ids: Iterable[list[int]], types: Iterable[list[int]], cut: list[bool]) -> Sequences:
    kinds = list(map(bytes, types))
    lengths = np.fromiter(map(len, kinds), np.int64)
    return Sequences(
        np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum()),
        np.frombuffer(bytearray().join(kinds), np.int8),
        lengths,
        np.array(cut),
    )
