"""What a task can predict. A new sort of label is a `Kind`, and a line in `KINDS`."""

from typing import Any

from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.errors import InputError
from minbert_fast.kinds.kind import Kind, Stated, Task
from minbert_fast.kinds.one_label.classes import Classes, Ordered
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.score import Score

KINDS: dict[str, type[Kind]] = {
    kind.name: kind
    for kind in (
        Classes,
        Ordered,
        Score,
    )
}


def learn(rows: CompleteRows, name: str | None, stated: Stated) -> tuple[Examples, Kind]:
    """Reads a training file. Without a kind's name, its labels are whatever they look like."""
    return (KINDS[name] if name else Labels).learn(rows, stated)


def read_task(stored: dict[str, Any]) -> Task:
    """Undoes `Task.stored`. Earlier releases stored no kind."""
    name = stored.get("kind") or (Classes if stored["labels"]["names"] else Score).name
    if name not in KINDS:
        raise InputError(f"the task {stored['name']} is of the kind {name}; upgrade minbert_fast")
    kind = KINDS[name].from_stored(stored)
    return Task(stored["name"], tuple(stored["text_columns"]), kind, stored.get("metric", ""))
