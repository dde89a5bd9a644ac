"""How a command ends when it cannot finish: with one line, and with nothing left behind."""

import errno
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from minbert_fast.errors import FallbackWarning, InputError, first_line

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        with _one_line_fallbacks():
            yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # As after `| head`. Typer ends quietly.
    except (InputError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank usually meets the same fault, and the launcher then ends this one.
            time.sleep(20)
        print(f"error: {_cause(error)}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # Or Python would try again as it exits, with a traceback.
        raise typer.Exit(1) from None


@contextmanager
def _one_line_fallbacks() -> Iterator[None]:
    """Python would add a path and a line of our source."""
    usual = warnings.formatwarning

    def formatted(message: Warning | str, category: type[Warning], *place: Any, **rest: Any) -> str:
        is_ours = issubclass(category, FallbackWarning)
        return f"{message}\n" if is_ours else usual(message, category, *place, **rest)

    warnings.formatwarning = formatted
    try:
        yield
    finally:
        warnings.formatwarning = usual


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """By default these end Python at once, and no `finally` removes a half-written file."""

    def end(number: int, frame: Any) -> None:
        raise SystemExit(128 + number)

    heard = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    for number in heard:
        signal.signal(number, end)
    try:
        yield
    finally:
        for number in heard:
            signal.signal(number, signal.SIG_DFL)


def _cause(error: InputError | OSError) -> str:
    if isinstance(error, InputError):
        return str(error)
    if error.errno in _NO_ROOM:
        return f"cannot write {error.filename or 'the output'}: {error.strerror}"
    return first_line(error)
