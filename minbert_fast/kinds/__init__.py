"""What a task can predict. A new sort of label is a `Kind`, and a line in `KINDS`."""

from contextlib import suppress
from typing import Any, NamedTuple

from minbert_fast.data.columns import NoHeader, Reading, Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.sources.memory import Source
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.answering.kind import Answering
from minbert_fast.kinds.kind import Kind, Stated, Task
from minbert_fast.kinds.masked_words.kind import MaskedWords
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.one_label.classes import Classes, Ordered
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.score import Score
from minbert_fast.kinds.reranking.kind import Reranking
from minbert_fast.kinds.retrieval.kind import Retrieval
from minbert_fast.kinds.tagging.kind import Tagging

KINDS: dict[str, type[Kind]] = {
    kind.name: kind
    for kind in (
        Classes,
        Ordered,
        Score,
        Answering,
        Tagging,
        MultiLabel,
        Reranking,
        Retrieval,
        MaskedWords,
    )
}


class Learnt(NamedTuple):
    rows: CompleteRows
    examples: Examples
    kind: Kind


def learn(
    path: Source, wanted: Wanted, reading: Reading, name: str | None, stated: Stated
) -> Learnt:
    """Reads a training file. Without a kind's name, it has classes or a score if it reads as
    either, and otherwise the first kind that its shape shows."""

    def rows_of(kind: type[Kind]) -> CompleteRows:
        return CompleteRows(kind.columns(path, wanted, reading))

    def read_as(kind: type[Kind]) -> Learnt:
        rows = rows_of(kind)
        return Learnt(rows, *kind.learn(rows, stated))

    def is_shown(kind: type[Kind]) -> bool:
        with suppress(InputError):
            return not issubclass(kind, Labels) and kind.shows_in(rows_of(kind))
        return False

    if name:
        return read_as(KINDS[name])
    try:
        return read_as(Labels)  # type: ignore[type-abstract]
    except InputError as error:
        if shown := next(filter(is_shown, KINDS.values()), None):
            return read_as(shown)
        if isinstance(error, NoHeader) and "is empty" not in str(error):
            advice = (
                f"if its rows have no class or score, say what they teach with {option('kind')}"
            )
            raise NoHeader(f"{error}; {advice}") from None
        raise


def read_task(stored: dict[str, Any]) -> Task:
    """Undoes `Task.stored`. Earlier releases stored no kind."""
    name = stored.get("kind") or (Classes if stored["labels"]["names"] else Score).name
    if name not in KINDS:
        raise InputError(f"the task {stored['name']} is of the kind {name}; upgrade minbert_fast")
    kind = KINDS[name].from_stored(stored)
    return Task(stored["name"], tuple(stored["text_columns"]), kind, stored.get("metric", ""))
