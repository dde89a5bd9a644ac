"""Covers a text of any length with sequences that a model can read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import ONE_AT_A_TIME, Tokeniser, batches
from minbert_fast.data.tokens import Sequences
from minbert_fast.errors import InputError

_OVERLAPPING_SHARE = 4  # Of 512 tokens, 128 are shared with the next window.


class Pieces(NamedTuple):
    """All of a text's tokens, with no special ones around them."""

    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2], in characters.
    word_numbers: list[int]  # Of the words into which the tokenizer split the text.


class Framed(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    first: int  # Where the tokens of its last text start.


def pieces_of(tokenizer: Any, texts: Sequence[Text]) -> Iterator[Pieces]:
    if not tokenizer.is_fast:
        raise InputError(
            f"the tokenizer of {tokenizer.name_or_path} does not say where its tokens lie in a "
            "text; choose a model with a tokenizer.json"
        )
    for (batch,) in batches([texts]):
        with ONE_AT_A_TIME:
            found = tokenizer(batch, add_special_tokens=False, truncation=False, verbose=False)
        for each in found.encodings:
            offsets = np.array(each.offsets, np.int32).reshape(-1, 2)
            yield Pieces(np.array(each.ids, np.int32), offsets, each.word_ids)


@dataclass(frozen=True)
class Frame:
    """The special tokens around one text or a pair, as a tokenizer sets them."""

    marks: list[list[tuple[int, int]]]  # Ids and types: before each text, and after the last.
    types: list[int]  # Of each text.
    max_length: int

    @classmethod
    def of(cls, tokeniser: Tokeniser, texts: int) -> Self:
        with ONE_AT_A_TIME:
            (probe,) = tokeniser.tokenizer(*["a"] * texts, truncation=False).encodings
        marks: list[list[tuple[int, int]]] = [[]]
        types: list[int] = []
        for token, kind, text in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
            if text is None:
                marks[-1].append((token, kind))
            elif text == len(types):
                marks.append([])
                types.append(kind)
        return cls(marks, types, tokeniser.max_length)

    @property
    def room(self) -> int:
        """For the texts' own tokens."""
        return self.max_length - sum(map(len, self.marks))

    def windows(self, tokens: int, taken: int = 0, overlaps: bool = True) -> list[range]:
        """Over a text of so many tokens, beside a first text that takes some of the room."""
        room = max(1, self.room - taken)
        shared = min(self.max_length // _OVERLAPPING_SHARE, room // 2) if overlaps else 0
        starts = range(0, max(tokens - shared, 1), room - shared)
        return [range(start, min(start + room, tokens)) for start in starts]

    def around(self, *texts: np.ndarray) -> Framed:
        parts = [np.array(self.marks[0], np.int32).reshape(-1, 2)]
        for ids, kind, after in zip(texts, self.types, self.marks[1:], strict=True):
            parts.append(np.column_stack([ids, np.full_like(ids, kind)]))
            parts.append(np.array(after, np.int32).reshape(-1, 2))
        ids, types = np.concatenate(parts).T
        return Framed(ids, types, sum(map(len, parts[:-2])))


def as_sequences(windows: Sequence[Framed], cut: Sequence[bool] | None = None) -> Sequences:
    return Sequences(
        np.concatenate([each.ids for each in windows], dtype=np.int32),
        np.concatenate([each.types for each in windows]).astype(np.int8),
        np.array([len(each.ids) for each in windows]),
        np.array(cut or [False] * len(windows)),
    )
