"""Notices that a run is asked to stop, so that it can save first."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Stopped(Exception):
    """The run has saved, and ends unfinished."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_status = 128 + signal_number


class StopRequests:
    def __init__(self, signals: Sequence[signal.Signals] = ()) -> None:
        self._signals = signals
        self._received: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread gets signals."""
        on_main = threading.current_thread() is threading.main_thread()
        # nohup's wish to ignore a signal stands, and a handler set in C could not be put back.
        heard = [
            x
            for x in self._signals
            if on_main and signal.getsignal(x) not in (signal.SIG_IGN, None)
        ]
        before = {each: signal.signal(each, self._receive) for each in heard}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def pending(self) -> int:
        """A signal's number, or 0."""
        return self._received[0] if self._received else 0

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
