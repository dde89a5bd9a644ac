"""The three tasks of the reports."""

from pathlib import Path

from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.one_label.score import Score

_PAIR = ("sentence1", "sentence2")

BUILT_IN = {
    task.name: task
    for task in (
        Task("sst", ("sentence",), Classes("sentiment", tuple("01234"))),
        Task("quora", _PAIR, Classes("is_duplicate", tuple("01"))),
        Task("sts", _PAIR, Score("similarity")),
    )
}
SAMPLE = Path(__file__).with_name("sample")


def course_file(task: str, split: str) -> str:
    """A built-in task's file in a --data folder."""
    return f"ids-sst-{split}.csv" if task == "sst" else f"{task}-{split}.csv"
