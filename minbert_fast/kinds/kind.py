"""`Kind`: all that the package knows about one sort of label, and the `Task` that has it.

A target is a label as a model learns it: a number, a vector or any object. An array of targets has
one entry for each example along its first axis.

Nothing here imports torch or matplotlib, so that `inspect` starts at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from minbert_fast.data.columns import Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Shelf
from minbert_fast.data.spellings import quoted
from minbert_fast.kinds.metrics import Metric, Outcome

if TYPE_CHECKING:
    from minbert_fast.kinds.charts import Plot
    from minbert_fast.kinds.head import HeadSpec


@dataclass(frozen=True)
class Stated:
    """What a task's settings say about its labels."""

    classes: tuple[str, ...] = ()
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Kind(ABC):
    """An instance holds what one task's training file shows, such as the names of its classes."""

    column: str

    name: ClassVar[str]  # As --kind spells it.

    # Reading

    @classmethod
    @abstractmethod
    def learn(cls, rows: CompleteRows, stated: Stated) -> tuple[Examples, "Kind"]:
        """Reads a training file."""

    @abstractmethod
    def parse(self, text: str) -> Any:
        """The target that a cell stands for, or None."""

    @abstractmethod
    def __str__(self) -> str:
        """What a label must be, as in "expected a number"."""

    def why_not(self, text: str) -> str:
        """The end of a message that begins "COLUMN is"."""
        return f"{quoted(text)}; expected {self}"

    def stack(self, targets: Sequence[Any]) -> np.ndarray:
        return np.array(targets, dtype=float)

    def read(self, rows: CompleteRows) -> Examples:
        """Reads a file whose labels must be of this task."""
        lines, by_row, targets = zip(*rows.with_targets(self), strict=True)
        shelf = Shelf()
        texts = [list(shelf.keeping_long(list(column))) for column in zip(*by_row, strict=True)]
        return Examples(rows.columns.path, texts, self.stack(targets), np.array(lines), rows.notes)

    def with_label_type(self, label_type: type | None) -> Self:
        """A table in memory has typed cells, and its predictions should equal them."""
        return self

    # Training

    @staticmethod
    @abstractmethod
    def head_class() -> "type[HeadSpec]": ...

    @property
    @abstractmethod
    def metrics(self) -> tuple[Metric, ...]:
        """Unless a task names another, the first chooses the best weights."""

    def suited_metric(self, targets: np.ndarray) -> str | None:
        """The name of one that means more than the first, for such training targets."""
        return None

    def strata(self, targets: np.ndarray) -> np.ndarray | None:
        """A number for each example, if a split should keep the share of each such number."""
        return None

    def constant_answers(self, targets: np.ndarray) -> list[Any]:
        """The targets that would do best on these training targets, whatever the text."""
        return []

    @property
    def marks_similar_pairs(self) -> bool:
        """Whether a target of 1 means that two texts are alike, which the ranking loss needs."""
        return False

    # Telling users

    @abstractmethod
    def decode(self, targets: np.ndarray) -> np.ndarray:
        """As users get them. The entries of its `tolist` must fit in JSON."""

    @abstractmethod
    def encode(self, values: Sequence[Any]) -> np.ndarray:
        """Undoes `decode`."""

    def cell(self, value: Any) -> Any:
        """An entry of `decode`, for a cell of a CSV file."""
        return value

    @property
    def summary(self) -> str:
        return self.name

    def describe(self, targets: np.ndarray) -> dict[str, Any]:
        """For `inspect`."""
        return {}

    def notes(self, task: str, targets: np.ndarray) -> list[str]:
        """On the training examples, before the first step."""
        return []

    def tally(self, targets: np.ndarray) -> Any:
        """What `plots` needs of the training examples. It must fit in JSON."""
        return None

    def plots(self, dev: "Predictions", tally: Any, colour: str) -> "list[Plot]":
        """For the task's section of the run's page."""
        return []

    def table(self, outcome: Outcome) -> "Table | None":
        """For the same section."""
        return None

    def worst_errors(self, outcome: Outcome, count: int) -> np.ndarray:
        order = np.argsort(-outcome.losses, kind="stable")
        wrong = (x for x in order if not np.array_equal(outcome.labels[x], outcome.predictions[x]))
        return np.fromiter(wrong, np.int64)[:count]

    def spell(self, value: Any) -> str:
        """An entry of `decode`, for the run's page."""
        return str(self.cell(value))

    # Storing

    def stored(self) -> dict[str, Any]:
        return {"labels": asdict(self)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Undoes `stored` and JSON."""
        fields: dict[str, Any] = {
            key: tuple(x) if isinstance(x, list) else x for key, x in stored["labels"].items()
        }
        return cls(**fields)


@dataclass(frozen=True)
class Task:
    name: str
    text_columns: tuple[str, ...]
    kind: Kind
    metric_name: str = ""  # Of the score that counts, if that is not the kind's first.

    @property
    def metrics(self) -> list[Metric]:
        """The one that counts comes first."""
        return sorted(self.kind.metrics, key=lambda metric: metric.name != self.metric_name)

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def is_pair(self) -> bool:
        return len(self.text_columns) == 2

    @property
    def can_rank(self) -> bool:
        return self.is_pair and self.kind.marks_similar_pairs

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.text_columns, self.kind.column)

    def stored(self) -> dict[str, Any]:
        own = {"name": self.name, "text_columns": self.text_columns, "kind": self.kind.name}
        return own | self.kind.stored() | ({"metric": self.metric_name} if self.metric_name else {})


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


@dataclass(frozen=True)
class Predictions:
    """A task's dev examples, and what a model made of them."""

    task: Task
    texts: Sequence[Sequence[Any]]  # Each gives its text to `str`.
    outcome: Outcome
