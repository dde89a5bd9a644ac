"""The names that pickles of earlier releases hold, as `minbert_fast.tasks.heads.Linear`."""

import sys
from typing import Any

from minbert_fast.kinds import kind
from minbert_fast.kinds.one_label import head, losses
from minbert_fast.model import heads, multitask, saving


class Task:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            name=state["name"], text_columns=state["text_columns"], kind=state["labels"]
        )
        self.__class__ = kind.Task  # type: ignore[assignment]


HeadSpec, MultitaskModel = head.PooledHead, multitask.MultitaskModel

_HERE = sys.modules[__name__]
_MOVED = {"heads": heads, "losses": losses, "saving": saving, "model": _HERE, "task": _HERE}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
