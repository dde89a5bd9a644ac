"""Finds a file's header, and in it the columns that a task reads."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from minbert_fast.data.sources import possible_tables
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.sources.table import Table, numbered, plain_name
from minbert_fast.errors import InputError, option

Names = tuple[str, ...]

# Those of the course, GLUE, Kaggle and MRPC, and a few more.
USUAL_TEXTS: tuple[Names, ...] = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *(("#1 string", "#2 string"), ("premise", "hypothesis"), ("question", "sentence")),
    *(("sentence",), ("text",), ("review",), ("phrase",)),
)
USUAL_LABELS: tuple[Names, ...] = (
    *(("label",), ("labels",), ("gold_label",), ("target",), ("class",), ("category",)),
    *(("sentiment",), ("is_duplicate",), ("quality",), ("similarity",), ("score",)),
    *(("rating",), ("stars",)),
)


@dataclass(frozen=True)
class Reading:
    """What a user says about a file."""

    no_header: bool = False
    encoding: str = "UTF-8"
    ignored_labels: Names = ()


@dataclass(frozen=True)
class Wanted:
    """Columns by name. Where none is named, or a default one is absent, a usual name serves."""

    texts: Names = ()
    label: str = ""
    are_texts_defaults: bool = True
    is_label_default: bool = True
    needs_label: bool = True
    more_labels: Names = ()  # Where a label takes several columns.
    usual_texts: tuple[Names, ...] = USUAL_TEXTS
    usual_labels: tuple[Names, ...] = USUAL_LABELS

    def given(self, texts: Sequence[str] | None, label: str | Sequence[str] | None) -> "Wanted":
        """With the names that a user chose, if any."""
        if texts and len(texts) not in ((len(self.texts),) if self.texts else (1, 2)):
            count = len(self.texts) or "1 or 2"
            raise InputError(f"the task takes {count} text column(s); got {', '.join(texts)}")
        chosen = self
        if texts:
            chosen = replace(chosen, texts=tuple(texts), are_texts_defaults=False)
        if label:
            first, *more = dict.fromkeys([label] if isinstance(label, str) else label)
            chosen = replace(chosen, label=first, more_labels=tuple(more), is_label_default=False)
        return chosen

    @property
    def labels(self) -> Names:
        return (self.label, *self.more_labels) if self.label else ()


@dataclass(frozen=True)
class Columns:
    path: Source
    reading: Reading
    table: Table
    texts: Names  # As the file spells them.
    label: str  # Empty where none is needed.
    more_labels: Names = ()
    keeps_spaces: bool = False  # Around a text, where offsets point into it.

    @property
    def labels(self) -> Names:
        return (self.label, *self.more_labels) if self.label else ()

    def place(self, name: str) -> int | None:
        names = [plain_name(each) for each in _names(self.table, self.reading)]
        if names.count(plain_name(name)) > 1:
            raise InputError(f"{self.path}: two columns are named {name}; rename one")
        return names.index(plain_name(name)) if plain_name(name) in names else None

    def first_present(self, names: Iterable[str]) -> Names:
        """The first of those that the file has, or none."""
        return tuple(name for name in names if self.place(name) is not None)[:1]

    @property
    def found(self) -> Wanted:
        """For another file of the same task."""
        return Wanted(self.texts, self.label, more_labels=self.more_labels)


class NoHeader(InputError):
    pass


def find_columns(
    path: Source,
    wanted: Wanted,
    reading: Reading | None = None,
    tables: Iterable[Table] | None = None,
) -> Columns:
    """`tables` are the ways to read the file, where its format is not a usual table's."""
    reading = reading or Reading()
    nearest: tuple[int, Table, list[str]] | None = None
    for table in tables or possible_tables(path, reading.encoding, not reading.no_header):
        names = _names(table, reading)
        matches = _matches_by_role(names, _by_position(wanted, names, reading))
        if table.header_line and _is_a_row(names, matches):
            matches["text"] = []
        if not (absent := [role for role, found in matches.items() if not found]):
            texts, *rest = (_only(path, role, found) for role, found in matches.items())
            label, *more = rest[0] if rest else ("",)
            if both := {label, *more} & {*texts} - {""}:
                raise InputError(f"{path}: {min(both)} cannot be both a text and the label")
            return Columns(path, reading, table, texts, label, tuple(more))
        # The line that is most like a header makes the message.
        is_wide = sum(bool(name.strip()) for name in names) > 1
        likeness = 2 * (len(matches) - len(absent)) + is_wide
        if names and (nearest is None or likeness > nearest[0]):
            nearest = likeness, table, absent
    if nearest is None:
        raise NoHeader(f"{path}: the file is empty")
    why = _why_no_column if reading.no_header else _why_no_header
    raise NoHeader(f"{path}: {why(wanted, *nearest[1:])}")


def _names(table: Table, reading: Reading) -> list[str]:
    return numbered(len(table.names)) if reading.no_header else table.names


def _by_position(wanted: Wanted, names: list[str], reading: Reading) -> Wanted:
    """A file with no header and nothing but the texts needs no --text."""
    has_only_texts = not wanted.needs_label and len(names) == max(len(wanted.texts), 1)
    if reading.no_header and wanted.are_texts_defaults and has_only_texts:
        return replace(wanted, texts=tuple(names))
    return wanted


def _matches_by_role(names: list[str], wanted: Wanted) -> dict[str, list[Names]]:
    spelling = {plain_name(name): name.strip() for name in names}
    usual = [each for each in wanted.usual_texts if len(wanted.texts) in (0, len(each))]
    matches = {"text": _matches(spelling, wanted.texts, usual if wanted.are_texts_defaults else ())}
    if wanted.needs_label:
        usual_labels = wanted.usual_labels if wanted.is_label_default else ()
        matches["label"] = _matches(spelling, wanted.labels, usual_labels)
    return matches


def _matches(spelling: dict[str, str], named: Names, usual: Sequence[Names]) -> list[Names]:
    def present(options: Sequence[Names]) -> list[Names]:
        fitting = (x for x in options if x and all(plain_name(name) in spelling for name in x))
        return [tuple(spelling[plain_name(name)] for name in each) for each in fitting]

    found = present([named]) or present(usual)
    # QNLI's "sentence" is half of a pair.
    return [each for each in found if not any({*each} < {*other} for other in found)]


def _is_a_row(names: list[str], matches: dict[str, list[Names]]) -> bool:
    """With `--text 1` and no header, a row whose label is 1 must not pass for one."""
    if not any(name.isdecimal() for each in matches["text"] for name in each):
        return False
    labels = {plain_name(x) for each in (*USUAL_LABELS, *matches.get("label", ())) for x in each}
    return not all(x.isdecimal() or x in {"", "id", *labels} for x in map(plain_name, names))


def _only(path: Source, role: str, found: list[Names]) -> Names:
    if len(found) > 1:
        options = " or ".join(" and ".join(each) for each in found)
        raise InputError(f"{path}: the {role} could be {options}; {_advice([role])}")
    return found[0]


def _advice(roles: Sequence[str]) -> str:
    flags = " and ".join(map(option, roles))
    return f"choose with {flags}, or with {' and '.join(roles)} in a task's settings"


def _sought(wanted: Wanted, absent: list[str]) -> str:
    names = {"text": ", ".join(wanted.texts), "label": ", ".join(wanted.labels)}
    return " or ".join(f"a {role} ({names[role]})".removesuffix(" ()") for role in absent)


def _shown(cells: Sequence[object]) -> str:
    return json.dumps([str(cell)[:40] for cell in cells[:12]], ensure_ascii=False)


def _why_no_header(wanted: Wanted, table: Table, absent: list[str]) -> str:
    fault, names = f"no header names {_sought(wanted, absent)}", _shown(table.names)
    if not table.header_line:
        return f"{fault}; its columns are {names}; {_advice(absent)}"
    by_number = option("text", 1)
    if wanted.needs_label:
        by_number += f" {option('label', 2)}"
    return (
        f"{fault}; line {table.header_line} reads as {names}; {_advice(absent)}; if the file has "
        f"no header, add {option('no_header', True)} and choose by number, as in {by_number}"
    )


def _why_no_column(wanted: Wanted, table: Table, absent: list[str]) -> str:
    blocks = table.blocks(range(len(table.names)))
    first = [column[0] for column in next((x.columns for x in blocks if x.columns), ())]
    return (
        f"no column is {_sought(wanted, absent)}; with {option('no_header', True)} they are "
        f"numbered from 1 to {len(table.names)}, and the first row reads as {_shown(first)}; "
        f"{_advice(absent)}"
    )
