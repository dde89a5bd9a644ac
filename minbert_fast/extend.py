"""Heads and losses of your own. docs/tasks.md has an example."""

import sys
from collections.abc import Callable
from typing import Any

from minbert_fast.kinds.one_label.losses import LOSSES, CrossEntropy, Loss, SquaredError
from minbert_fast.model.heads import HEADS, Head, Layers
from minbert_fast.model.multitask import is_built_in

__all__ = ["CrossEntropy", "Head", "Layers", "Loss", "SquaredError", "main", "register"]

# These were free in an earlier release, so a program may have its own part of that name.
_LATER_NAMES = ("scaled-cosine", "soft-cross-entropy")


def register[Part: type](name: str) -> Callable[[Part], Part]:
    """A class decorator. Settings can then name the head or the loss."""

    def add(part: Part) -> Part:
        if not issubclass(part, Head | Loss):
            raise TypeError(f"{part.__name__} is neither a Head nor a Loss")
        table: dict[str, Any] = HEADS if issubclass(part, Head) else LOSSES
        if name in table and is_built_in(table[name]) and name not in _LATER_NAMES:
            raise ValueError(f"{name} is built in; choose another name")
        table[name] = part
        return part

    return add


def main() -> None:
    """Runs the `minbert-fast` command line, in a script that has registered its parts."""
    from minbert_fast.cli import app

    # The deepspeed launcher puts this before the command's name. The environment has it too.
    app([argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")])
