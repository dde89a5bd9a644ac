"""Notices that a run is asked to stop, so that it can save first."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(Exception):
    """The run has saved, and ends unfinished."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_status = 128 + signal_number


class StopRequests:
    """Create it early: it must see the launcher alive.

    On one node the `deepspeed` command dies of a signal without passing it on, and so a rank takes
    the death of that command, or of the process between them, as SIGTERM.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._parents: list[tuple[psutil.Process, int]] = []
        with suppress(psutil.Error):
            rank, launcher = psutil.Process(), psutil.Process(os.getppid())
            if "deepspeed.launcher.launch" in launcher.cmdline():
                self._parents.append((rank, launcher.pid))
                command = psutil.Process(launcher.ppid())
                if {"deepspeed", "ds"} & {Path(word).name for word in command.cmdline()[:3]}:
                    self._parents.append((launcher, command.pid))

    @contextmanager
    def listening(self) -> Iterator[None]:
        # nohup's wish to ignore a signal stands.
        heard = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
        before = {each: signal.signal(each, self._receive) for each in heard}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def pending(self) -> int:
        """A signal's number, or 0."""
        if self._received:
            return self._received[0]
        try:
            is_orphan = any(child.ppid() != parent for child, parent in self._parents)
        except psutil.NoSuchProcess:
            is_orphan = True
        return signal.SIGTERM * is_orphan

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
