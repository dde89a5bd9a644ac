"""Entities as spans of characters, which is how both words with tags and marked texts are held."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self, TypedDict

import numpy as np

from minbert_fast.data.sources.table import Remark
from minbert_fast.kinds.structured import BadRow
from minbert_fast.kinds.tagging.schemes import Run

_NO_SPANS = "with labels that are neither tags nor spans"
_KEYS = {
    "start": ("start", "start_offset"),
    "end": ("end", "end_offset"),
    "label": ("label", "labels", "type", "tag", "entity_group"),
}
_OVERLAPPING = Remark("kept", "with spans that overlap, of which the longest are learnt")


class Entity(TypedDict):
    start: int
    end: int
    label: str
    text: str


class Words(str):
    """A text that came as words, which are joined by spaces."""

    bounds: np.ndarray  # [words, 2], in characters.

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        text = cls(" ".join(words))
        ends = np.fromiter(accumulate(len(word) + 1 for word in words), np.int32) - 1
        text.bounds = np.column_stack([ends - np.fromiter(map(len, words), np.int32), ends])
        return text


def entity(text: str, start: int, end: int, label: str) -> Entity:
    return {"start": int(start), "end": int(end), "label": label, "text": text[start:end]}


def of_runs(text: str, bounds: np.ndarray, found: Iterable[Run]) -> list[Entity]:
    return [entity(text, bounds[first, 0], bounds[last, 1], label) for first, last, label in found]


def as_runs(entities: Iterable[Entity], bounds: np.ndarray) -> list[Run]:
    """Over the words that each touches. Where two touch one word, the longer has it."""
    found, is_taken = [], np.zeros(len(bounds), bool)
    for each in sorted(entities, key=lambda each: each["start"] - each["end"]):
        first = int(np.searchsorted(bounds[:, 1], each["start"], "right"))
        stop = int(np.searchsorted(bounds[:, 0], each["end"]))
        if first < stop and not is_taken[first:stop].any():
            is_taken[first:stop] = True
            found.append(Run(first, stop - 1, each["label"]))
    return sorted(found)


def of_spans(text: str, spans: list[Any], note: Callable[[Remark], None]) -> list[Entity]:
    """As doccano, Label Studio and spaCy write them. Spaces at a span's ends are dropped."""
    found = set()
    for start, end, label, quote in map(_fields, spans):
        if quote is not None and text[start:end].strip() != quote.strip():
            start, end = (_from_utf_16(text, place) for place in (start, end))
        if not 0 <= start < end <= len(text) or not (words := text[start:end].strip()):
            raise BadRow("with a span outside its text")
        if quote is not None and words != quote.strip():
            raise BadRow("with a span whose text is not where its offsets say")
        start = text.index(words, start)
        found.add((start, start + len(words), label))
    ordered = sorted(found)
    if any(later[0] < earlier[1] for earlier, later in pairwise(ordered)):
        note(_OVERLAPPING)
    return [entity(text, *each) for each in ordered]


def _fields(span: Any) -> tuple[int, int, str, str | None]:
    quote = None
    if isinstance(span, dict):
        quote = span.get("text") if isinstance(span.get("text"), str) else None
        span = [next((span[key] for key in keys if key in span), None) for keys in _KEYS.values()]
    match span:
        case [int(start), int(end), str(label) | int(label) | [str(label), *_]] if str(
            label
        ).strip():
            return start, end, str(label).strip(), quote
    raise BadRow(_NO_SPANS)


def _from_utf_16(text: str, place: int) -> int:
    """A tool that runs in a browser may count an emoji as two."""
    return len(text.encode("utf-16-le")[: 2 * max(place, 0)].decode("utf-16-le", "ignore"))
