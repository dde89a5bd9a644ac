"""`Kind`: all that the package knows about one sort of label, and the `Task` that has it.

A target is a label as a model learns it: a number, a vector or any object. An array of targets has
one entry for each example along its first axis.

Nothing here imports torch or matplotlib, so that `inspect` starts at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from minbert_fast.data.columns import Columns, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Shelf, Text
from minbert_fast.data.sources.memory import Source
from minbert_fast.data.spellings import quoted
from minbert_fast.errors import InputError, option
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
    cuts_texts: ClassVar[bool] = True  # Otherwise windows cover a long one.
    takes_words: ClassVar[bool] = False  # Whether a list of them may stand for a text.

    # Reading

    @classmethod
    def columns(cls, path: Source, wanted: Wanted, reading: Reading) -> Columns:
        if wanted.more_labels:
            raise InputError(
                f"{option('label')} is given as {' and '.join(wanted.labels)}; a task takes one "
                "label, unless its kind is multi-label"
            )
        return find_columns(path, wanted, reading)

    @classmethod
    def shows_in(cls, rows: CompleteRows) -> bool:
        """Whether a file that has this kind's columns, and has no classes or scores, is of it."""
        return False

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

    def wanted(self, texts: tuple[str, ...]) -> Wanted:
        """In another file of the task."""
        return Wanted(texts, self.column)

    def stream(self, rows: CompleteRows) -> Iterator[tuple[int, list[str], Any]]:
        """Each example's line, texts and target, from a file whose labels must be of this task."""
        return rows.with_targets(self)

    def read(self, rows: CompleteRows) -> Examples:
        lines, by_row, targets = zip(*self.stream(rows), strict=True)
        texts: list[list[Text]] = [list(column) for column in zip(*by_row, strict=True)]
        if self.cuts_texts:
            shelf = Shelf()
            texts = [list(shelf.keeping_long(list(map(str, column)))) for column in texts]
        return Examples(rows.columns.path, texts, self.stack(targets), np.array(lines), rows.notes)

    def unlabelled(self, cells: list[str]) -> list[str]:
        """An example's texts, from a row that is to be predicted."""
        return cells

    def as_in_file(self, examples: Examples) -> Examples:
        """With a row for each of the file's, where an example joins several."""
        return examples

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

    def split_keys(self, examples: Examples) -> Iterable[Text] | None:
        """Examples with the same key stay on one side of a split. By default it is all texts."""
        return None

    def size(self, examples: Examples) -> int:
        """About how many places in a batch one pass takes."""
        return len(examples)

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

    def answers(self, predictions: np.ndarray) -> np.ndarray:
        """What `Predictor.predict` returns."""
        return self.decode(predictions)

    @property
    def fields(self) -> tuple[str, ...] | None:
        """The columns of `predict`'s CSV after the id. None where it prints JSON Lines."""
        return ("prediction",)

    def record(self, answer: Any, texts: Sequence[str]) -> dict[str, Any]:
        """What `predict` prints for an entry of `answers`."""
        return {"prediction": self.cell(answer)}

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

    def error(self, texts: Sequence[str], label: Any, prediction: Any) -> "Mistake":
        """For the run's page, from entries of `decode`."""
        return Mistake(texts, self.spell(label), self.spell(prediction))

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
        return self.kind.wanted(self.text_columns)

    def stored(self) -> dict[str, Any]:
        own = {"name": self.name, "text_columns": self.text_columns, "kind": self.kind.name}
        return own | self.kind.stored() | ({"metric": self.metric_name} if self.metric_name else {})


class Mistake(NamedTuple):
    texts: Sequence[str]
    label: str
    prediction: str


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
