"""The three tasks of the reports."""

from dataclasses import dataclass

from minbert_fast.data.examples import Labels


@dataclass(frozen=True)
class Task:
    name: str
    file_stem: str
    text_columns: tuple[str, ...]
    labels: Labels
    default_head: str
    default_loss: str

    @property
    def metric(self) -> str:
        return "accuracy" if self.labels.are_classes else "pearson"

    @property
    def is_pair(self) -> bool:
        return len(self.text_columns) == 2

    def file_name(self, split: str) -> str:
        return f"{self.file_stem}-{split}.csv"


_PAIR = ("sentence1", "sentence2")

TASKS = {
    task.name: task
    for task in (
        Task(
            "sst", "ids-sst", ("sentence",), Labels("sentiment", 4, True), "linear", "cross-entropy"
        ),
        Task(
            "quora",
            "quora",
            _PAIR,
            Labels("is_duplicate", 1, True),
            "cross-encoder",
            "binary-cross-entropy",
        ),
        Task("sts", "sts", _PAIR, Labels("similarity", 5, False), "cross-encoder", "squared-error"),
    )
}
