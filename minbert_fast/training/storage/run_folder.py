"""A run's folder: no other run's files are overwritten, and only one run writes to it."""

import errno
import fcntl
import os
import secrets
from datetime import datetime
from pathlib import Path

from minbert_fast.errors import InputError
from minbert_fast.storing import writing


def new_name() -> Path:
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def check(folder: Path, resume: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --output takes a folder")
    if not (folder.exists() and any(folder.iterdir())):
        return
    if not resume:
        raise InputError(
            f"{folder} is not empty; add --resume to go on, or choose another --output"
        )
    if not (folder / "checkpoints").is_dir():
        raise InputError(f"{folder} is not a run's folder, so there is nothing to resume")
    if (folder / "metrics.json").exists() and not any(folder.glob("checkpoints/step-*")):
        raise InputError(f"{folder} is a finished run with no checkpoint; choose another --output")


def claim(folder: Path, resume: bool) -> list[str]:
    """Creates the folder, and locks it until this process ends. Returns notes."""
    check(folder, resume)  # Again, as loading the data and the model took a while.
    with writing(folder):
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(f"another run is writing to {folder}; wait until it ends") from None
        return [f"{folder} cannot be locked ({error.strerror}); start no second run in it"]
    return []
