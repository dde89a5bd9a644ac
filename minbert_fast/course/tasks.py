"""What a task is, and the three of the reports."""

from dataclasses import dataclass
from typing import Any

from minbert_fast.data.columns import Wanted
from minbert_fast.kinds.one_label.labels import Labels


@dataclass(frozen=True)
class Task:
    name: str
    text_columns: tuple[str, ...]
    labels: Labels

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Task":
        """Undoes `asdict` and JSON."""
        labels = Labels(**stored["labels"] | {"names": tuple(stored["labels"]["names"])})
        return cls(stored["name"], tuple(stored["text_columns"]), labels)

    @property
    def metric(self) -> str:
        return "accuracy" if self.labels.are_classes else "pearson"

    @property
    def is_pair(self) -> bool:
        return len(self.text_columns) == 2

    @property
    def can_rank(self) -> bool:
        return self.is_pair and self.labels.classes == 2 and self.labels.has_order

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.text_columns, self.labels.column)


_PAIR = ("sentence1", "sentence2")

BUILT_IN = {
    task.name: task
    for task in (
        Task("sst", ("sentence",), Labels("sentiment", tuple("01234"))),
        Task("quora", _PAIR, Labels("is_duplicate", tuple("01"))),
        Task("sts", _PAIR, Labels("similarity")),
    )
}


def course_file(task: str, split: str) -> str:
    """A built-in task's file in a --data folder."""
    return f"{'ids-' * (task == 'sst')}{task}-{split}.csv"
