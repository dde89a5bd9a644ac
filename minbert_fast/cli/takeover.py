"""What the train command does to its process: its signals, its threads and its pages."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from minbert_fast.training.stopping import StopRequests


class AnyStop(StopRequests):
    """Create it early: it must see the launcher alive.

    On one node the `deepspeed` command dies of a signal without passing it on, and so a rank takes
    the death of that command, or of the process between them, as SIGTERM.
    """

    def __init__(self) -> None:
        super().__init__([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        self._parents: list[tuple[psutil.Process, int]] = []
        with suppress(psutil.Error):
            rank, launcher = psutil.Process(), psutil.Process(os.getppid())
            if "deepspeed.launcher.launch" in launcher.cmdline():
                self._parents.append((rank, launcher.pid))
                command = psutil.Process(launcher.ppid())
                if {"deepspeed", "ds"} & {Path(word).name for word in command.cmdline()[:3]}:
                    self._parents.append((launcher, command.pid))

    def pending(self) -> int:
        return super().pending() or (signal.SIGTERM if self._is_orphan() else 0)

    def _is_orphan(self) -> bool:
        try:
            return any(child.ppid() != parent for child, parent in self._parents)
        except psutil.NoSuchProcess:
            return True


def ask_for_huge_pages() -> None:
    """Several ranks map each large buffer afresh, and small pages would cost a fifth of a step.

    torch reads this at its first allocation.
    """
    has_them = Path("/sys/kernel/mm/transparent_hugepage").exists()
    if has_them and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def share_cores() -> None:
    """The launcher gives every rank all the cores, and they would fight over them."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_SIZE", 1))
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
