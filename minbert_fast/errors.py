"""How the package tells users about their input, and about leaving the fast path."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

_names_keywords = ContextVar("names_keywords", default=False)
_KEYWORDS = {"train": "data", "set": "settings"}  # Those that differ from their flags.


class InputError(ValueError):
    """A fault that the user can mend. Commands print it as one line, with no traceback."""


class FallbackWarning(UserWarning):
    """The result is right, but a slower path computes it."""


class TruncationWarning(UserWarning):
    """Texts were cut to the model's length."""


@cache
def warn_fallback(message: str) -> None:
    """Warns once a process for each message, as these fire in every layer of every step."""
    warnings.warn(f"minbert_fast: {message}", FallbackWarning, stacklevel=3)


@cache
def log_once(message: str) -> None:
    logging.getLogger("minbert_fast").warning(f"minbert_fast: {message}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def option(name: str, value: object = None) -> str:
    """An option as the user writes it: a flag, or within `naming_keywords` a keyword of `train`."""
    if _names_keywords.get():
        keyword = _KEYWORDS.get(name, name)
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    return f"{flag}={value}" if str(value).startswith("-") else f"{flag} {value}"


@contextmanager
def naming_keywords() -> Iterator[None]:
    token = _names_keywords.set(True)
    try:
        yield
    finally:
        _names_keywords.reset(token)
