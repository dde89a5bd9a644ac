"""SQuAD's JSON as a table, and the ways in which a cell holds answers."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, TypedDict

from minbert_fast.data.sources.table import Record, Remark, Table
from minbert_fast.data.sources.unfolded import Unfolded
from minbert_fast.data.spellings import nested, number
from minbert_fast.kinds.structured import BadRow, Row

OFFSET = "answer_start"
_MOVED = Remark(
    "kept", "with an answer that is not where its offset says, but elsewhere in the context"
)
_MISSHAPEN = Remark("skipped", "without SQuAD's paragraphs and qas")


class Span(TypedDict):
    text: str
    start: int
    end: int


def squad(table: Table) -> Unfolded:
    """A row is a question, and notes give its number from 1 as its line."""

    def unfold(articles: Iterator[Record]) -> Iterator[Record]:
        rows = (row for _, cells, _ in articles for row in _questions(cells and cells[0]))
        for line, row in enumerate(rows, 1):
            yield Record(line, row, None if row else _MISSHAPEN)

    names = ["id", "question", "context", "answers"]
    return Unfolded("SQuAD's JSON", table, ["paragraphs"], names, unfold)


def _questions(paragraphs: Any) -> Iterator[list[Any] | None]:
    for paragraph in paragraphs if isinstance(paragraphs, list) else [None]:
        own = paragraph if isinstance(paragraph, dict) else {}
        questions = own.get("qas")
        for each in questions if isinstance(questions, list) else [None]:
            if not isinstance(each, dict):
                yield None
                continue
            answers = [] if each.get("is_impossible") else each.get("answers")
            yield [each.get("id"), each.get("question"), own.get("context"), answers]


def answers_in(row: Row) -> list[Span]:
    """The list is empty where the question has none."""
    context, spans, is_moved = row.texts[1], list[Span](), False
    stated = [(str(text), start) for text, start in _stated(row.cells) if str(text or "").strip()]
    for text, start in stated:
        words = text.strip()
        places = [each.start() for each in re.finditer(f"(?={re.escape(words)})", context)]
        if not places:
            continue
        if isinstance(start, int) and start >= 0:
            wanted = start + text.index(words)
            place = min(places, key=lambda each: abs(each - wanted))
            is_moved |= place != wanted
        else:  # With no offset, "4" is not the one in "2014".
            whole = re.search(rf"(?<!\w){re.escape(words)}(?!\w)", context)
            place = whole.start() if whole else places[0]
        spans.append({"text": words, "start": place, "end": place + len(words)})
    if stated and not spans:
        raise BadRow("with an answer that is not in the context")
    if is_moved:
        row.note(_MOVED)
    return spans


def _stated(cells: list[str]) -> list[tuple[Any, Any]]:
    """Each answer's text, and its offset or None."""
    cell, *offsets = cells
    value: Any = nested(cell)
    if value is None:
        start = number(offsets[0]) if offsets else None
        return [(cell, None if start is None else int(start))]
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        starts = value.get(OFFSET)
        return list(zip_longest(texts, starts if isinstance(starts, list) else []))
    items = value if isinstance(value, list) else [value]
    if any(isinstance(x, list) or (isinstance(x, dict) and "text" not in x) for x in items):
        raise BadRow("with answers that have no text")
    return [
        (x["text"], x.get(OFFSET, x.get("start"))) if isinstance(x, dict) else (x, None)
        for x in items
    ]
