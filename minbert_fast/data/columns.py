"""Finds a file's header, and in it the columns that a task reads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minbert_fast.data.table import Table, possible_tables
from minbert_fast.errors import InputError

Names = tuple[str, ...]

# Those of the course, GLUE, Kaggle and MRPC, and a few more.
_USUAL_TEXTS: tuple[Names, ...] = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *(("#1 string", "#2 string"), ("premise", "hypothesis"), ("question", "sentence")),
    *(("sentence",), ("text",), ("review",), ("phrase",)),
)
_USUAL_LABELS: tuple[Names, ...] = (
    *(("label",), ("labels",), ("gold_label",), ("target",), ("class",), ("category",)),
    *(("sentiment",), ("is_duplicate",), ("quality",), ("similarity",), ("score",)),
    *(("rating",), ("stars",)),
)


@dataclass(frozen=True)
class Wanted:
    """Columns by name. Where none is named, or a default one is absent, a usual name serves."""

    texts: Names = ()
    label: str = ""
    are_texts_defaults: bool = True
    is_label_default: bool = True
    needs_label: bool = True

    def given(self, texts: Sequence[str] | None, label: str | None) -> "Wanted":
        """With the names that a user chose, if any."""
        if texts and len(texts) not in ((len(self.texts),) if self.texts else (1, 2)):
            count = len(self.texts) or "1 or 2"
            raise InputError(f"the task takes {count} text column(s); got {', '.join(texts)}")
        return Wanted(
            tuple(texts or self.texts),
            label or self.label,
            self.are_texts_defaults and not texts,
            self.is_label_default and not label,
            self.needs_label,
        )


@dataclass(frozen=True)
class Columns:
    path: Path
    table: Table
    texts: Names  # As the file spells them.
    label: str  # Empty where none is needed.

    def place(self, name: str) -> int | None:
        names = [_plain(each) for each in self.table.names]
        if names.count(_plain(name)) > 1:
            raise InputError(f"{self.path}: two columns are named {name}; rename one")
        return names.index(_plain(name)) if _plain(name) in names else None

    @property
    def found(self) -> Wanted:
        """For another file of the same task."""
        return Wanted(self.texts, self.label)


class NoHeader(InputError):
    pass


def find_columns(path: Path, wanted: Wanted) -> Columns:
    nearest: tuple[int, Table, list[str]] | None = None
    for table in possible_tables(path):
        spelling = {_plain(name): name.strip() for name in table.names}
        usual = [each for each in _USUAL_TEXTS if len(wanted.texts) in (0, len(each))]
        matches = {"text": _matches(spelling, wanted.texts, usual * wanted.are_texts_defaults)}
        if wanted.needs_label:
            named = (wanted.label,) * bool(wanted.label)
            matches["label"] = _matches(spelling, named, _USUAL_LABELS * wanted.is_label_default)
        if not (absent := [role for role, found in matches.items() if not found]):
            texts, *label = (_only(path, role, found) for role, found in matches.items())
            if label and label[0][0] in texts:
                raise InputError(f"{path}: {label[0][0]} cannot be both a text and the label")
            return Columns(path, table, texts, label[0][0] if label else "")
        # The line that is most like a header makes the message.
        likeness = 2 * (len(matches) - len(absent)) + (sum(map(bool, spelling)) > 1)
        if nearest is None or likeness > nearest[0]:
            nearest = likeness, table, absent
    if nearest is None:
        raise NoHeader(f"{path}: the file is empty")
    raise NoHeader(f"{path}: {_why_no_header(wanted, *nearest[1:])}")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _matches(spelling: dict[str, str], named: Names, usual: Sequence[Names]) -> list[Names]:
    def present(options: Sequence[Names]) -> list[Names]:
        fitting = (each for each in options if each and all(_plain(n) in spelling for n in each))
        return [tuple(spelling[_plain(name)] for name in each) for each in fitting]

    found = present([named]) or present(usual)
    # QNLI's "sentence" is half of a pair.
    return [each for each in found if not any({*each} < {*other} for other in found)]


def _only(path: Path, role: str, found: list[Names]) -> Names:
    if len(found) > 1:
        options = " or ".join(" and ".join(each) for each in found)
        raise InputError(f"{path}: the {role} could be {options}; {_advice([role])}")
    return found[0]


def _advice(roles: Sequence[str]) -> str:
    flags = " and ".join(f"--{role}" for role in roles)
    return f"choose with {flags}, or with {' and '.join(roles)} in a task's settings"


def _why_no_header(wanted: Wanted, table: Table, absent: list[str]) -> str:
    names = {"text": ", ".join(wanted.texts), "label": wanted.label}
    sought = " or ".join(f"a {role} ({names[role]})".removesuffix(" ()") for role in absent)
    shown = json.dumps([name[:40] for name in table.names[:12]], ensure_ascii=False)
    where = f"line {table.header_line} reads as" if table.header_line else "its columns are"
    return f"no header names {sought}; {where} {shown}; {_advice(absent)}"
