"""How the package tells users about their input, and about leaving the fast path."""

import warnings
from functools import cache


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


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
