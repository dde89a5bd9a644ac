"""Opens a run's `model/` folder, with a head of the right kind for each task."""

from pathlib import Path
from typing import Any

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.inference.stock import open_stock
from minbert_fast.kinds import read_task
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.model.files import DESCRIPTION, HEADS_FILE
from minbert_fast.model.saving import Saved, read_model


def load_model(folder: Path, trusts_code: bool = False, needs_head: bool = True) -> Saved[HeadSpec]:
    """Or a stock model's folder, or its name on the Hub."""
    if _is_stock(folder):
        return open_stock(str(folder), trusts_code, needs_head)
    return read_model(folder, read_spec, trusts_code)


def _is_stock(folder: Path) -> bool:
    if folder.exists():
        return (folder / "config.json").is_file() and not any(
            (folder / name).exists() for name in (DESCRIPTION, HEADS_FILE)
        )
    # A run's folder that is mistyped is not sought on the Hub.
    is_a_runs = folder.name == "model" or (len(folder.parts) > 1 and folder.parent.exists())
    return len(folder.parts) <= 2 and not folder.is_absolute() and not is_a_runs


def read_spec(name: str, stored: dict[str, Any]) -> HeadSpec:
    # Format 1 had only the built-in tasks.
    task = read_task(stored.pop("task")) if "task" in stored else BUILT_IN[name]
    return task.kind.head_class()(task, **stored)
