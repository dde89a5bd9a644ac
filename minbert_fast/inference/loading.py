"""Opens a run's `model/` folder, with a head of the right kind for each task."""

from pathlib import Path
from typing import Any

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds import read_task
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.model.saving import Saved, read_model


def load_model(folder: Path, trusts_code: bool = False) -> Saved[HeadSpec]:
    return read_model(folder, read_spec, trusts_code)


def read_spec(name: str, stored: dict[str, Any]) -> HeadSpec:
    # Format 1 had only the built-in tasks.
    task = read_task(stored.pop("task")) if "task" in stored else BUILT_IN[name]
    return task.kind.head_class()(task, **stored)
