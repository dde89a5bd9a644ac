"""`MultiLabel`. A target is a 0 or a 1 for each label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import USUAL_LABELS, Columns, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.spellings import class_key, flat_list, number
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.by_name import f1_table
from minbert_fast.kinds.kind import Kind, Stated, Table
from minbert_fast.kinds.metrics import Metric, Outcome, ratio_of_sums
from minbert_fast.kinds.multi_label.cells import Spelling, flags_in_each, mark_in
from minbert_fast.kinds.one_label.doubts import look_alikes
from minbert_fast.kinds.structured import BadRow, Row, Structured, check_limit, objects, sound

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

MAX_LABELS = 2000  # Dev keeps a probability for each label of each example.
_COMBINATIONS_THAT_SHOW = 5
_IN_A_NOTE = 100


def _by_label(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """F1's two counts: all of the first, and then all of the second."""
    return np.column_stack([2 * (labels & predictions), labels + predictions]).astype(np.int64)


def _macro_f1(statistics: np.ndarray) -> float:
    hits, mentions = np.split(statistics.sum(0), 2)
    return float(np.mean(hits / np.maximum(mentions, 1)))


def _together(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.column_stack([2 * (labels & predictions).sum(1), (labels + predictions).sum(1)])


@dataclass(frozen=True)
class MultiLabel(Structured):
    names: tuple[str, ...]
    mark: str = ","
    flagged: tuple[str, ...] = ()
    has_columns: bool = False  # Then each of `flagged` is one.

    name, text_counts = "multi-label", (1, 2)
    usual_labels = (*USUAL_LABELS, ("tags",), ("categories",), ("classes",))
    metrics = (
        Metric("macro_f1", _by_label, _macro_f1),
        Metric("micro_f1", _together, ratio_of_sums),
    )

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        return find_columns(path, cls.with_usual_names(wanted), reading)

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        if rows.columns.more_labels:
            return True
        cells = _distinct_cells(rows)
        if any(len(flat_list(cell) or ()) > 1 for cell in cells):
            return True
        # 1,2 could as well be a decimal, and one odd name with a comma could be a class.
        mark, alone = mark_in(cells), {class_key(x) for x in cells if number(x) is None}
        parts = [{*map(class_key, cell.split(mark))} for cell in cells]
        joined = sum(len(each) > 1 and each <= alone for each in parts)
        return mark != " " and joined >= _COMBINATIONS_THAT_SHOW

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        columns = rows.columns
        spelling = _spelling(CompleteRows(columns), stated)
        names = stated.classes or spelling.flagged or _names(CompleteRows(columns), spelling)
        check_limit(rows, len(names), MAX_LABELS, "labels")
        if len(names) < 2:
            raise InputError(
                f"{columns.path}: {columns.label} names fewer than two labels; for a column of 0 "
                f"and 1 for each label, give {option('label')} for each"
            )
        kind = cls(columns.label, names, spelling.mark, spelling.flagged, bool(columns.more_labels))
        examples = kind.read(rows)
        twins = look_alikes("labels", kind.describe(examples.labels)["classes"])
        examples.notes += [f"{columns.path}: {note}" for note in twins]
        return examples, kind

    def wanted(self, texts: tuple[str, ...]) -> Wanted:
        return Wanted(texts, self.column, more_labels=self.flagged[1:] if self.has_columns else ())

    def stream(self, rows: CompleteRows) -> Any:
        if not rows.columns.more_labels:
            return super().stream(rows)
        # The columns may come in another order, or be fewer.
        names = rows.columns.labels
        are_known = None not in map(self.place, names) or len(names) != len(self.flagged)
        own = MultiLabel(self.column, self.names, flagged=names if are_known else self.flagged)
        return Structured.stream(own, rows)

    def example(self, row: Row) -> tuple[list[str], np.ndarray]:
        places = list(map(self.place, Spelling(self.mark, self.flagged).names(row.cells)))
        if None in places:
            raise BadRow("with a label that the task does not have")
        return row.texts, self._flags(places)

    def place(self, name: str) -> int | None:
        return self._places.get(class_key(name))

    def __str__(self) -> str:
        return f"any number of {len(self.names)} labels"

    def stack(self, targets: Sequence[Any]) -> np.ndarray:
        return np.array(targets, np.int8).reshape(-1, len(self.names))

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.multi_label.head import MultiLabelHead

        return MultiLabelHead

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest label, or a stratum of its own for the rows with none."""
        counts = np.where(targets, targets.sum(0), np.inf)
        return np.where(targets.any(1), counts.argmin(1), len(self.names))

    def constant_answers(self, targets: np.ndarray) -> list[Any]:
        return [self._flags([targets.sum(0).argmax()]), self._flags(range(len(self.names)))]

    def decode(self, targets: np.ndarray) -> np.ndarray:
        return objects([self.names[place] for place in np.flatnonzero(row)] for row in targets)

    def encode(self, values: Sequence[Any]) -> np.ndarray:
        return self.stack([self._flags(map(self.place, names)) for names in values])

    def cell(self, value: Any) -> str:
        return ",".join(value)

    def spell(self, value: Any) -> str:
        return "every label" if len(value) == len(self.names) else ", ".join(value) or "no label"

    @property
    def summary(self) -> str:
        return str(self)

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        sizes = sorted(Counter(targets.sum(1).tolist()).items())
        counts = dict(zip(self.names, targets.sum(0).tolist(), strict=True))
        return {"classes": counts, "in a row": {str(size): count for size, count in sizes}}

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        shown = [f"{name}: {count:,}" for name, count in self.describe(targets)["classes"].items()]
        if len(shown) > _IN_A_NOTE:
            shown[_IN_A_NOTE:] = [f"and {len(shown) - _IN_A_NOTE:,} more"]
        return [f"{task}'s labels, with their train examples: {', '.join(shown)}"]

    def is_wrong(self, outcome: Outcome) -> np.ndarray:
        return (outcome.labels != outcome.predictions).any(1)

    def table(self, outcome: Outcome) -> Table:
        wanted, said = outcome.labels, outcome.predictions
        return f1_table("label", self.names, (wanted & said).sum(0), wanted.sum(0), said.sum(0))

    def _flags(self, places: Any) -> np.ndarray:
        flags = np.zeros(len(self.names), np.int8)
        flags[list(places)] = 1
        return flags

    @cached_property
    def _places(self) -> dict[str | int, int]:
        return {class_key(name): place for place, name in enumerate(self.names)}


def _distinct_cells(rows: CompleteRows) -> set[str]:
    return {cells[0] for _, _, cells in rows.with_cells()}


def _spelling(rows: CompleteRows, stated: Stated) -> Spelling:
    if rows.columns.more_labels:
        return Spelling(flagged=rows.columns.labels)
    mark = mark_in(cells := _distinct_cells(rows))
    if not (count := flags_in_each(cells, mark)):
        return Spelling(mark)
    if stated.classes and len(stated.classes) != count:
        raise InputError(
            f"{rows.columns.path}: each row has {count} flags, and classes lists "
            f"{len(stated.classes)} names"
        )
    return Spelling(mark, stated.classes or tuple(map(str, range(count))))


def _names(rows: CompleteRows, spelling: Spelling) -> tuple[str, ...]:
    """Each as it is first spelt. Numbers are in their order, and words in the alphabet's."""
    names: dict[str | int, str] = {}
    for _, found in sound(rows, lambda row: spelling.names(row.cells)):
        for name in found:
            names.setdefault(class_key(name), name)
        check_limit(rows, len(names), MAX_LABELS, "labels")
    return tuple(names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key)))
