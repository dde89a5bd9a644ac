"""Between a tag for each word and the runs of words that the tags mark, as conlleval reads them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
IOB2, BIOES, PLAIN, EACH_WORD = "IOB2", "BIOES", "IO", "a tag for each word"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_SAME_AS = {"L": "E", "U": "S"}  # BILOU's letters.


class Run(NamedTuple):
    first: int
    last: int
    label: str


def has_prefix(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag))


def parts(tag: str) -> tuple[str, str]:
    """Its letter and its label. A bare label goes on as I does."""
    if match := _PREFIXED.fullmatch(tag):
        return _SAME_AS.get(match[1], match[1]), match[2]
    return (OUTSIDE, "") if tag == OUTSIDE else ("I", tag)


def scheme_of(tags: Iterable[str]) -> str:
    """IOB1 is read as IOB2 is, since an I that continues nothing starts an entity in both."""
    letters = {parts(tag)[0] if has_prefix(tag) or tag == OUTSIDE else "" for tag in tags}
    if letters & {"E", "S"}:
        return BIOES
    if letters & {"B", "I"}:
        return IOB2
    return PLAIN if OUTSIDE in letters else EACH_WORD


def runs(tags: Sequence[str]) -> list[Run]:
    """Any sequence has a reading, whether or not it is valid."""
    found: list[Run] = []
    open_label = None
    for place, (letter, label) in enumerate(map(parts, tags)):
        if letter in "IE" and label == open_label:
            found[-1] = found[-1]._replace(last=place)
        elif letter != OUTSIDE:
            found.append(Run(place, place, label))
        open_label = label if letter in "BI" else None
    return found


def spelt(found: Iterable[Run], words: int, scheme: str) -> list[str]:
    """Always a valid sequence of that scheme."""
    tags = [OUTSIDE] * words
    for first, last, label in found:
        letters = ["B", *"I" * (last - first)]
        if scheme == BIOES:
            letters[-1] = "E" if last > first else "S"
        has_letters = scheme in (IOB2, BIOES)
        tags[first : last + 1] = [f"{x}-{label}" if has_letters else label for x in letters]
    return tags
