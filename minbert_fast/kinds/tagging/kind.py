"""`Tagging`. A target is a text's entities."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from minbert_fast.data.columns import Columns, Reading, Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.sources.conll import Conll
from minbert_fast.data.sources.memory import InMemory, Source
from minbert_fast.data.spellings import flat_list, nested
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.by_name import f1_table
from minbert_fast.kinds.kind import Kind, Stated, Table
from minbert_fast.kinds.metrics import Outcome, of_each
from minbert_fast.kinds.structured import (
    BadRow,
    Row,
    Structured,
    about_so_many_windows,
    check_limit,
    first_rows,
)
from minbert_fast.kinds.tagging import files, schemes
from minbert_fast.kinds.tagging.entities import Entity, Words, as_runs, of_runs, of_spans
from minbert_fast.kinds.tagging.schemes import BIOES, EACH_WORD, IOB2, OUTSIDE, Run

if TYPE_CHECKING:
    from minbert_fast.kinds.head import HeadSpec

MAX_TYPES = 1000


def _keys(entities: Iterable[Entity]) -> set[tuple[int, int, str]]:
    return {(each["start"], each["end"], each["label"]) for each in entities}


def _hits(recall_weight: float, label: list[Entity], found: list[Entity]) -> tuple[float, float]:
    counted = recall_weight * len(label) + (1 - recall_weight) * len(found)
    return len(_keys(label) & _keys(found)), counted


@dataclass(frozen=True)
class Tagging(Structured):
    tags: tuple[str, ...] = ()  # The head's outputs.
    scheme: str = IOB2  # Of the file's tags, and so of those that are predicted.
    numbered: tuple[str, ...] = ()  # The tags that a file's numbers stand for.

    name, cuts_texts, takes_words = "tagging", False, True
    usual_texts = (("tokens",), ("words",), ("text",), ("sentence",))
    usual_labels = tuple(
        (name,) for name in ("ner_tags", "tags", "ner", "labels", "label", "entities", "spans")
    )
    metrics = tuple(
        of_each(name, partial(_hits, weight))
        for name, weight in {"f1": 0.5, "precision": 0.0, "recall": 1.0}.items()
    )

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        return replace(files.find(path, cls.with_usual_names(wanted), reading), keeps_spaces=True)

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        def shows(text: str, cell: str) -> bool:
            spans, tags = nested(cell), _listed(cell)
            if isinstance(spans, list) and any(isinstance(x, list | dict) for x in spans):
                return True
            is_tagged = any(schemes.has_prefix(tag) or tag == OUTSIDE for tag in tags)
            is_tagged = is_tagged or flat_list(text) is not None
            return is_tagged and len(tags) == len(_listed(text)) > 1

        if isinstance(rows.columns.table, Conll):
            return True
        return any(shows(text, cells[0]) for (text,), cells in first_rows(rows))

    @classmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, Kind]:
        columns, numbered = rows.columns, stated.classes
        if isinstance(columns.path, InMemory) and not numbered:
            numbered = tuple(columns.path.class_names(columns.place(columns.label) or 0))
        cells = (cells[0] for _, _, cells in CompleteRows(columns).with_cells())
        spelt = {tag for cell in cells if not _has_spans(cell) for tag in _listed(cell)}
        spelt.discard("")
        if spelt and not numbered and all(tag.lstrip("-").isdecimal() for tag in spelt):
            raise InputError(
                f"{columns.path}: its tags are numbers; list their names in order under classes, "
                "in the task's settings"
            )
        scheme = schemes.scheme_of(numbered or spelt) if spelt else IOB2
        kind = cls(columns.label, (), scheme, numbered)
        examples = kind.read(rows)
        types = sorted({each["label"] for target in examples.labels for each in target})
        check_limit(rows, len(types), MAX_TYPES, "types of tag")
        if not types:
            raise InputError("; ".join([f"{columns.path}: nothing in it is tagged", *rows.notes]))
        if not any(" " in str(text) for text in examples.texts[0]) and spelt:
            raise InputError(
                f"{columns.path}: each row has one word; give a sentence's words and tags as "
                f"lists, or as CoNLL columns with a blank line after each sentence, and choose "
                f"them with {option('text')} and {option('label')}"
            )
        return examples, kind.with_types(types)

    def with_types(self, types: Iterable[str]) -> "Tagging":
        """Those that it lacks get a B and an I."""
        new = [f"{letter}-{name}" for name in types if name not in self.types for letter in "BI"]
        return replace(self, tags=(*(self.tags or [OUTSIDE]), *new))

    @property
    def types(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (schemes.parts(tag)[1] for tag in self.tags))))

    def example(self, row: Row) -> tuple[list[str], list[Entity]]:
        (text,), (cell,) = self.unlabelled(row.texts), row.cells
        if not cell or not text:
            raise BadRow("without a label or a text")
        if _has_spans(cell) and not isinstance(text, Words):
            spans = nested(cell)
            if not isinstance(spans, list):
                raise BadRow("with labels that are neither tags nor spans")
            return [text], of_spans(text, spans, row.note)
        words = text if isinstance(text, Words) else Words.of(text.split())
        if len(tags := _listed(cell)) != len(words.bounds) or "" in tags or _has_spans(cell):
            raise BadRow("with tags and words of unequal number")
        tags = list(map(self._named, tags))
        if self.scheme == EACH_WORD:
            found = [Run(place, place, tag) for place, tag in enumerate(tags)]
        else:
            found = schemes.runs(tags)
        return [words], of_runs(words, words.bounds, found)

    def unlabelled(self, cells: list[str]) -> list[str]:
        return cells if (words := flat_list(cells[0])) is None else [Words.of(words)]

    def _named(self, tag: str) -> str:
        if tag.isdecimal() and int(tag) < len(self.numbered):
            tag = self.numbered[int(tag)]
        needs_prefix = self.scheme in (IOB2, BIOES) and tag != OUTSIDE
        if needs_prefix and not schemes.has_prefix(tag):
            raise BadRow("with a tag that is neither O nor of the form B-type")
        return tag

    def __str__(self) -> str:
        return f"a span of text, with one of the types {', '.join(self.types)}"

    @staticmethod
    def head_class() -> "type[HeadSpec]":
        from minbert_fast.kinds.tagging.head import TaggingHead

        return TaggingHead

    def size(self, examples: Examples) -> int:
        return about_so_many_windows(examples.texts[0])

    @property
    def fields(self) -> None:
        return None

    def record(self, answer: Any, texts: Sequence[str]) -> dict[str, Any]:
        if not isinstance(words := texts[0], Words):
            return {"entities": answer}
        found = as_runs(answer, words.bounds)
        return {"entities": answer, "tags": schemes.spelt(found, len(words.bounds), self.scheme)}

    @property
    def summary(self) -> str:
        return f"tags of {len(self.types)} type{'s' * (len(self.types) != 1)}"

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        return {"scheme": self.scheme, "entities": dict(sorted(_count(targets).items()))}

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        counts = ", ".join(f"{name}: {n:,}" for name, n in _count(targets).most_common(100))
        return [f"{task}'s types, with their train examples: {counts}"]

    def table(self, outcome: Outcome) -> Table:
        pairs = zip(outcome.labels, outcome.predictions, strict=True)
        hits = Counter(key[2] for label, found in pairs for key in _keys(label) & _keys(found))
        wanted, said = _count(outcome.labels), _count(outcome.predictions)
        names = sorted(wanted | said)
        return f1_table(
            "type", names, *(np.array([x[n] for n in names]) for x in (hits, wanted, said))
        )

    def spell(self, value: Any) -> str:
        return "; ".join(f"{each['text']} ({each['label']})" for each in value) or "none"


def _count(targets: np.ndarray) -> Counter[str]:
    return Counter(each["label"] for target in targets for each in target)


def _listed(cell: str) -> list[str]:
    items = flat_list(cell)
    return cell.split() if items is None else [item.strip() for item in items]


def _has_spans(cell: str) -> bool:
    """An empty list has none, and that is a text without entities."""
    return nested(cell) is not None and not flat_list(cell)
