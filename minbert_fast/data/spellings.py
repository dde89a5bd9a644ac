"""What a label's spelling says: a number, a missing value, a list, or another label's twin."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?")
# With marks between thousands that cannot be read in another way: 1,234.5 or 1 234 or 1.234.567.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[., '\u2019])\d{3}((?P=mark)\d{3})*)"
    r"((?!(?P=mark))[.,](?P<fraction>\d+))?",
    re.ASCII,
)
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,98})([.,]0*)?", re.ASCII)
_SCALAR = r"""("([^"\\]|\\.)*"|'[^']*'|-?\d+(\.\d+)?|true|false)"""
_LIST_OF_ONE = re.compile(rf"\[\s*{_SCALAR}\s*\]")
_LIST_OR_OBJECT = re.compile(
    rf"\[\s*({_SCALAR}[\s,]+[^\s,].*|[\[{{].*)\]|\{{\s*[\"'].*\}}", re.DOTALL
)
_NUMPY_LIST = re.compile(rf"\[\s*({_SCALAR}\s+)+{_SCALAR}\s*\]")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
# As pandas, R, databases and spreadsheets write them. NA and None may be classes.
_MISSING = {
    *("n/a", "#n/a", "#na", "<na>", "null", "nan", "-nan", "\\n", "[]", "-", "--", "\u2014"),
    *("\u2013", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
}


def quoted(text: str) -> str:
    return json.dumps(text[:40], ensure_ascii=False)


def tidy(text: str) -> str:
    """A list of one label is that label."""
    if match := _LIST_OF_ONE.fullmatch(text):
        try:
            return str(json.loads(match[1])).strip() if match[1][0] == '"' else match[1].strip("'")
        except ValueError:
            return match[1].strip('"')
    return text


def _normal(text: str) -> str:
    if text.isascii():
        return tidy(text).strip()
    text = unicodedata.normalize("NFKC", tidy(text)).translate(_INVISIBLE)
    return text.replace("\u2212", "-").strip()


def number(text: str) -> float | None:
    text = _normal(text)
    if _NUMBER.fullmatch(text):
        value = float(text.replace(",", "."))
    elif match := _GROUPED.fullmatch(text):
        value = float(f"{match['whole'].replace(match['mark'], '')}.{match['fraction'] or 0}")
    else:
        return None
    return value if math.isfinite(value) else None


def plain_numbers(texts: Sequence[str]) -> list[float] | None:
    """Their values, quickly, if all are written as programs write them."""
    return list(map(float, texts)) if all(map(_PLAIN_NUMBER.fullmatch, texts)) else None


def is_percentage(text: str) -> bool:
    return _normal(text).endswith("%") and score(text) is not None


def score(text: str) -> float | None:
    """12% is 12."""
    return number(_normal(text).removesuffix("%"))


def is_missing(text: str) -> bool:
    return _normal(text).casefold() in _MISSING or not _normal(text)


def holds_several(text: str) -> bool:
    """Whether it is a list or an object, as JSON or Python spells one."""
    return bool(_LIST_OR_OBJECT.fullmatch(text)) and not _LIST_OF_ONE.fullmatch(text)


def nested(text: str) -> list[Any] | dict[Any, Any] | None:
    """The list or the object that a cell holds, as JSON, Python or NumPy spells it."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    if _NUMPY_LIST.fullmatch(text):  # Python would join its strings into one.
        text = f"[{', '.join(each[0] for each in re.finditer(_SCALAR, text))}]"
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list | dict) else None


def flat_list(text: str) -> list[str] | None:
    """The items of a cell that holds a list of strings or numbers."""
    items = nested(text)
    if isinstance(items, list) and all(isinstance(x, str | int | float) for x in items):
        return [json.dumps(x) if isinstance(x, bool) else str(x) for x in items]
    return None


def folded(text: str) -> str | int:
    """Without what never sets two classes apart: case, _ for a space, and the .0 of 1.0."""
    if _WHOLE.fullmatch(text):
        return int(re.split("[.,]", text)[0])
    if _NUMBER.fullmatch(text):
        text = text.replace(",", ".")
    return " ".join(text.casefold().replace("_", " ").split())


def class_key(text: str) -> str | int:
    """Equal for two spellings of one class. Codes such as 1.1 and 1.10 stay apart."""
    return folded(_normal(text))
