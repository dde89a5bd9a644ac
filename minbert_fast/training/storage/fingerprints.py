"""Digests of a run's data. Checkpoints hold them, so the bytes that go in must never change."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from minbert_fast.data.examples import Examples

_DIGITS = 16
_TEXTS_PER_PIECE = 256


def of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:_DIGITS]


def of_examples(examples: Examples, same_line_breaks: bool) -> str:
    """`of([texts, labels])`, without all of it in memory."""
    digest = hashlib.sha256()
    for piece in _as_json(examples, same_line_breaks):
        digest.update(piece.encode())
    if examples.documents is not None:
        digest.update(examples.documents.keys)
    return digest.hexdigest()[:_DIGITS]


def with_newlines(texts: list[str]) -> list[str]:
    """Saving a delimited file on another system may change the line breaks in its cells."""
    return [x.replace("\r\n", "\n").replace("\r", "\n") if "\r" in x else x for x in texts]


def _as_json(examples: Examples, same_line_breaks: bool) -> Iterator[str]:
    for index, column in enumerate(examples.texts):
        yield "], [" if index else "[[["
        for start in range(0, len(column), _TEXTS_PER_PIECE):
            texts = column[start : start + _TEXTS_PER_PIECE]
            piece = json.dumps(texts, default=str)
            if same_line_breaks and "\\r" in piece:
                piece = json.dumps(with_newlines(list(map(str, texts))))
            yield f", {piece[1:-1]}" if start else piece[1:-1]
    yield f"]], {json.dumps(examples.labels.tolist())}]"
