"""A run's folder: no other run's files are overwritten, and only one run writes to it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from minbert_fast.errors import InputError, first_line, option
from minbert_fast.storing import writing


def new_name() -> Path:
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def check(folder: Path, resume: bool) -> None:
    another = f"choose another {option('output')}"
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; {option('output')} takes a folder")
    if not (folder.exists() and any(folder.iterdir())):
        return
    if not resume:
        raise InputError(
            f"{folder} is not empty; add {option('resume', True)} to go on, or {another}"
        )
    if not (folder / "checkpoints").is_dir():
        raise InputError(f"{folder} is not a run's folder, so there is nothing to resume")
    if (folder / "metrics.json").exists() and not any(folder.glob("checkpoints/step-*")):
        raise InputError(f"{folder} is a finished run with no checkpoint; {another}")


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[list[str]]:
    """Creates the folder, and locks it. Gives notes."""
    check(folder, resume)  # Again, as loading the data and the model took a while.
    with writing(folder):
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    lock, notes = FileLock(folder / ".lock", blocking=False), []
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing to {folder}; wait until it ends") from None
    except (OSError, NotImplementedError) as error:
        notes.append(f"{folder} cannot be locked ({first_line(error)}); start no second run in it")
    try:
        yield notes
    finally:
        lock.release()
