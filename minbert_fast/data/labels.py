"""Pickles of earlier releases name this class."""

from abc import ABC
from typing import Any


class Labels(ABC):  # noqa: B024  # It must be laid out in memory as a `Kind` is.
    def __setstate__(self, state: dict[str, Any]) -> None:
        from minbert_fast.kinds import read_task

        current = read_task({"name": "", "text_columns": (), "labels": state}).kind
        vars(self).update(vars(current))
        self.__class__ = type(current)  # type: ignore[assignment]
