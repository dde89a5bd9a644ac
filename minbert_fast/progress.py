"""Progress on stderr: a live bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 30


def _console(visible: bool = True) -> Console:
    return Console(
        stderr=True,
        quiet=not visible,
        # A notebook gets plain lines, as rich's own display there needs widgets.
        force_jupyter=False,
        force_terminal=sys.stderr is not None and sys.stderr.isatty(),
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )


def counting[Row](rows: Iterable[Row], visible: bool = True) -> Iterator[Row]:
    """Shows how many have passed, if there is a terminal."""
    if not (visible and (console := _console()).is_terminal):
        yield from rows
        return
    columns = TextColumn("{task.completed:,.0f} rows"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield from progress.track(rows)


class Bar:
    def __init__(self, progress: Progress, title: str, done: int, total: int) -> None:
        self._progress, self._title, self._total = progress, title, total
        self._task = progress.add_task(title, completed=done, total=total, status="")
        self._first = self._done = done
        self._started = self._printed = time.monotonic()

    def advance(self, amount: int, status: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        left = (now - self._started) / max(1, self._done - self._first) * (self._total - self._done)
        status = f"{status}  {timedelta(seconds=round(left))} left".strip()
        self._progress.update(self._task, completed=self._done, status=status)
        console = self._progress.console
        due = now - self._printed > _SECONDS_BETWEEN_LINES
        if not console.is_terminal and (
            due or (self._done == self._total and self._title == "train")
        ):
            console.print(f"{self._title} {self._done}/{self._total}  {status}")
            self._printed = now


class Display:
    def __init__(self, visible: bool) -> None:
        self._console = _console(visible)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (visible and self._console.is_terminal),
        )

    def say(self, message: str) -> None:
        self._console.print(message)

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Bar]:
        self._progress.start()
        bar = Bar(self._progress, title, done, total)
        try:
            yield bar
        finally:
            self._progress.remove_task(bar._task)
            if not self._progress.tasks and not self._progress.disable:
                self._progress.stop()
