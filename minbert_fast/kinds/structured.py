"""What the kinds share whose label is more than one class or score. There, a row that is at fault
is named in a note, and the rest of the file is used."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minbert_fast.data.columns import USUAL_LABELS, USUAL_TEXTS, Columns, Names, Reading, Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.long_texts import Text
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.sources.table import Remark
from minbert_fast.errors import InputError
from minbert_fast.kinds.kind import Kind
from minbert_fast.kinds.metrics import Outcome

_ROWS_THAT_SHOW = 1000
_CHARACTERS_A_WINDOW = 1800


class BadRow(Exception):
    """Its text ends the note "skipped 3 rows ...", so it is the same for all rows of that fault."""


class Row(NamedTuple):
    texts: list[str]
    cells: list[str]  # Of the label's columns. They may be empty.
    note: Callable[[Remark], None]


class Structured(Kind):
    """Unless a kind says otherwise, a target is made of lists and dicts, just as users get it."""

    usual_texts: ClassVar[tuple[Names, ...]] = USUAL_TEXTS
    usual_labels: ClassVar[tuple[Names, ...]] = USUAL_LABELS
    text_counts: ClassVar[tuple[int, ...]] = (1,)

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        return super().columns(path, cls.with_usual_names(wanted), reading)

    @classmethod
    def with_usual_names(cls, wanted: Wanted) -> Wanted:
        if wanted.texts and len(wanted.texts) not in cls.text_counts:
            counts = " or ".join(map(str, cls.text_counts))
            raise InputError(
                f"{cls.name} takes {counts} text column(s); got {', '.join(wanted.texts)}"
            )
        texts = tuple(each for each in cls.usual_texts if len(each) in cls.text_counts)
        return replace(wanted, usual_texts=texts, usual_labels=cls.usual_labels)

    @abstractmethod
    def example(self, row: Row) -> tuple[list[str], Any]:
        """Its texts and its target. Raises `BadRow`."""

    def stream(self, rows: CompleteRows) -> Iterator[tuple[int, list[str], Any]]:
        return ((line, texts, target) for line, (texts, target) in sound(rows, self.example))

    def parse(self, text: str) -> None:
        """A cell means nothing without its row."""
        return None

    def stack(self, targets: Sequence[Any]) -> np.ndarray:
        return objects(targets)

    def decode(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        return objects(values)

    def worst_errors(self, outcome: Outcome, count: int) -> np.ndarray:
        order = np.argsort(-outcome.losses, kind="stable")
        return order[self.is_wrong(outcome)[order]][:count]

    def is_wrong(self, outcome: Outcome) -> np.ndarray:
        """By default, where the first metric gives less than it could."""
        gained, possible = self.metrics[0].by_example(outcome).T
        return gained < possible


def sound(rows: CompleteRows, read: Callable[[Row], Any]) -> Iterator[tuple[int, Any]]:
    """The line of each row that `read` takes, and what it makes of it."""
    is_empty = True
    for line, texts, cells in rows.with_cells():
        try:
            found = read(Row(texts, cells, partial(rows.note, line)))
        except BadRow as fault:
            rows.note(line, Remark("skipped", str(fault)))
        else:
            is_empty = False
            yield line, found
    if is_empty:
        raise InputError("; ".join([f"{rows.columns.path}: no row is usable", *rows.notes]))


def first_rows(rows: CompleteRows) -> list[tuple[list[str], list[str]]]:
    """Their texts and label cells."""
    return [(texts, cells) for _, texts, cells in islice(rows.with_cells(), _ROWS_THAT_SHOW)]


def objects(items: Iterable[Any]) -> np.ndarray:
    """With one axis, even where the items are lists of one length."""
    return np.fromiter(items, object)


def about_so_many_windows(texts: Iterable[Text]) -> int:
    return sum(math.ceil(len(text) / _CHARACTERS_A_WINDOW) for text in texts)


def check_limit(rows: CompleteRows, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{rows.columns.path} has more than {limit:,} {what}, the limit")
