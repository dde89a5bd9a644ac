"""Works out what a column's labels are. Where they have two readings, it names both."""

import re
from collections.abc import Mapping
from typing import NoReturn

from minbert_fast.data.sources.memory import place_of
from minbert_fast.data.spellings import (
    class_key,
    holds_several,
    is_percentage,
    number,
    quoted,
    score,
    tidy,
)
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.one_label.classes import MAX_CLASSES, NO_AND_YES, Classes, Ordered
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.score import COMMA_IS_UNCLEAR, THOUSANDS_COMMA, Score

_FEW = 20  # More whole numbers than this could as well be a score.
_ORDERED_WORDS = (*NO_AND_YES, ("negative", "positive"), ("negative", "neutral", "positive"))
_THOUSANDS_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_TWO_WHOLE_NUMBERS = re.compile(r"(0|[1-9]\d*),(0|[1-9]\d*)")
_AMOUNT = re.compile(r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+ ?([$€£¥]|[^\W\d]{1,5})")


def _kind_option() -> str:
    return f"{option('kind')}, or kind in a task's settings"


class _Column:
    def __init__(self, file: object, name: str, first_lines: Mapping[str, int]) -> None:
        self.file, self.name, self.first_lines = file, name, first_lines
        self.spellings = list(first_lines)

    def refuse(self, label: str, cause: str) -> NoReturn:
        place = place_of(self.file, self.first_lines[label])
        raise InputError(f"{place}: {self.name} is {quoted(label)}, {cause}")


def infer_labels(
    file: object, name: str, first_lines: Mapping[str, int], kind: str | None
) -> Labels:
    """`first_lines` has each spelling of a label, and the line where it first occurs."""
    column = _Column(file, name, first_lines)
    for label in filter(holds_several, column.spellings):
        column.refuse(label, f"a list or an object, and not one label; see {_kind_option()}")
    if kind is None:
        _refuse_joined_labels(column)
        _refuse_amounts(column)
    if len({*map(class_key, column.spellings)}) < 2:
        raise InputError(f"{file}: {name} is always {quoted(column.spellings[0])}")
    if kind == Score.name or (kind is None and _looks_like_a_score(column)):
        return _score(column)
    return _classes(column, Ordered if kind == Ordered.name else Classes)


def _looks_like_a_score(column: _Column) -> bool:
    scores = [score(label) for label in column.spellings]
    values = {value for value in scores if value is not None}
    if None in scores:
        return len(values) > scores.count(None)  # Then `_score` names the first word.
    if not all(value.is_integer() for value in values):
        return True
    if len(values) > _FEW and not any(map(is_percentage, column.spellings)):
        raise InputError(
            f"{column.file}: {column.name} has {len(values):,} different whole numbers, which "
            f"could be classes or a score; say which with {_kind_option()}"
        )
    return len(values) > _FEW


def _score(column: _Column) -> Labels:
    values = {}
    for label in column.spellings:
        if (value := score(label)) is None:
            column.refuse(
                label,
                "and not a number; mend the line, or leave such rows out with "
                f"{option('ignore_label')}, or if it is a class, give classes as {_kind_option()}",
            )
        values[label] = value
    if any(map(is_percentage, values)):
        for label in (each for each in values if values[each] and not is_percentage(each)):
            column.refuse(label, "which could be a percentage or a fraction; give every label a %")
    _refuse_thousands_commas(column)
    _refuse_thousands_points(column, values)
    low, high = min(values.values()), max(values.values())
    if low == high:
        raise InputError(f"{column.file}: {column.name} is always {quoted(column.spellings[0])}")
    return Score(column.name, low=low, high=high, is_bounded=False)


def _refuse_thousands_commas(column: _Column) -> None:
    """Unless another label, such as 3,5, shows that the comma marks decimals."""
    with_commas = [label for label in column.spellings if label.count(",") == 1]
    unclear = list(filter(THOUSANDS_COMMA.fullmatch, with_commas))
    if unclear and all("." in label for label in {*with_commas} - {*unclear}):
        column.refuse(unclear[0], COMMA_IS_UNCLEAR)


def _refuse_thousands_points(column: _Column, values: dict[str, float]) -> None:
    pointed = [label for label in values if label.count(".") == 1 and "," not in label]
    if not pointed or not all(map(_THOUSANDS_POINT.fullmatch, pointed)):
        return
    # 3.800 beside 4 is a decimal. Beside 875 or 12,5 it may not be.
    if any("," in label or abs(values[label]) >= 100 for label in values.keys() - pointed):
        column.refuse(
            pointed[0],
            f"whose point could mark decimals ({values[pointed[0]]:g}) or thousands "
            f"({pointed[0].replace('.', '')}); write thousands with no mark, or if they are "
            "decimals, give range in a task's settings",
        )


def _refuse_joined_labels(column: _Column) -> None:
    if label := _listed_numbers(column.spellings):
        column.refuse(
            label,
            f"which could be a decimal ({label.replace(',', '.')}) or a list of two labels; for "
            f"decimals give score as {_kind_option()}; for lists give multi-label",
        )
    if label := _listed_names(column.spellings):
        column.refuse(
            label,
            f"which could be one class or a list of several labels; for one class give classes as "
            f"{_kind_option()}; for lists give multi-label",
        )


def _listed_numbers(spellings: list[str]) -> str | None:
    """A label such as 1,2, where its parts are more like labels than like decimals."""
    joined = [label for label in spellings if "," in label]
    if not joined or not all(map(_TWO_WHOLE_NUMBERS.fullmatch, joined)):
        return None
    pairs = [tuple(map(int, label.split(","))) for label in joined]
    firsts, seconds = ({*parts} for parts in zip(*pairs, strict=True))
    alone = {int(label) for label in spellings if label.isdecimal()}
    if seconds <= {0, 5} or any(first == second for first, second in pairs):
        return None
    are_sorted = all(first < second for first, second in pairs) and len(firsts) > 1
    recur = firsts | seconds <= alone or (are_sorted and seconds & (firsts | alone))
    return joined[0] if recur else None


def _listed_names(spellings: list[str]) -> str | None:
    """A label such as joy,anger, whose parts are labels too, or recur in many others."""
    alone = set(map(class_key, spellings))
    for mark in (",", ";", "|", " "):
        parts = {
            label: [class_key(part) for part in label.split(mark) if part.strip()]
            for label in spellings
            if mark in label and score(label) is None
        }
        joined = {label: each for label, each in parts.items() if len(each) > 1}
        is_combined = len(joined) > max(len({x for each in joined.values() for x in each}), _FEW)
        for label, each in joined.items():
            # Names have spaces too, but only a row of tags repeats its words.
            is_list = (is_combined or {*each} <= alone) if mark != " " else False
            if is_list or (is_combined and len({*each}) < len(each)):
                return label
    return None


def _refuse_amounts(column: _Column) -> None:
    if len(column.spellings) > _FEW and all(map(_AMOUNT.fullmatch, column.spellings)):
        column.refuse(
            column.spellings[0],
            "which could be a score or a class; for a score remove the unit, and for a class give "
            f"classes as {_kind_option()}",
        )


def _classes(column: _Column, kind: type[Classes]) -> Labels:
    names: dict[str | int, str] = {}
    for label in column.spellings:
        names.setdefault(class_key(label), tidy(label))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"{column.file}: {column.name} has more than {MAX_CLASSES:,} classes, the limit"
        )
    values = {key: number(name) for key, name in names.items()}
    are_numbers = None not in values.values()
    if all(isinstance(key, int) or values[key] is None for key in names):
        names |= {key: str(key) for key in names if isinstance(key, int)}  # 2.0 is the class 2.
    elif are_numbers and not _listed_numbers(column.spellings):
        names = {key: name.replace(",", ".") for key, name in names.items()}
    known = next((words for words in _ORDERED_WORDS if names.keys() == {*words}), None)
    order = known or sorted(names, key=lambda key: (values[key] if are_numbers else 0, str(key)))
    return kind(column.name, tuple(names[key] for key in order), are_numbers or bool(known))
