"""`HeadSpec`: the half of a kind that computes, from a task's texts to losses and predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import Sequences, column_groups, cut_examples, example_lengths
from minbert_fast.data.wording import Wording
from minbert_fast.errors import InputError
from minbert_fast.families.family import Classifier
from minbert_fast.kinds.keeping import ANOTHER_KIND, Kept, Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.padded import Padded
from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import MultitaskModel

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

# Writes a stock model to a folder, and returns a program that loads it under the quoted name.
Exporter = Callable[[Path, str], str]

_OF_SOME_HEADS = (
    *("head", "pooling", "loss", "hidden", "oversamples", "class_weights", "threshold"),
    *("query_prompt", "document_prompt", "mined_negatives", "both_orders"),
)


@dataclass(frozen=True)
class Choices:
    """What a task's settings say about its head. None leaves the choice to the kind."""

    head: str | None = None
    pooling: str | None = None
    loss: str | None = None
    hidden: tuple[int, ...] = ()
    ordinal_exponent: float = 1.5
    ranks_pairs: bool = False
    oversamples: bool = False
    activation: str = "gelu"
    threshold: float | str | None = None  # Or the name of the metric that is to choose it.
    class_weights: Mapping[str, float] | str | None = None
    has_sentence_modules: bool = False  # Whether the starting model is a sentence-transformers one.
    classifier: Classifier = field(default_factory=Classifier)  # The stock one of its family.
    query_prompt: str | None = None
    document_prompt: str | None = None
    mined_negatives: int = 0
    both_orders: bool = False
    model_prompts: Mapping[str, str] = field(default_factory=dict)  # The starting model's, by name.

    def first_stated(self, *names: str) -> str | None:
        """The setting of the first of those that the user has chosen."""
        keys = {"oversamples": "oversample", "hidden": "hidden_layers"}
        return next((keys.get(name, name) for name in names if getattr(self, name)), None)


@dataclass(frozen=True)
class Encoded:
    """Examples as a head reads them. Each array has one entry for each example."""

    inputs: list[Sequences]
    targets: np.ndarray | None = None
    layout: np.ndarray | None = None  # For a head on tokens, such as where each word starts.

    @property
    def lengths(self) -> np.ndarray:
        return example_lengths(self.inputs)

    @property
    def cut_rows(self) -> np.ndarray:
        return cut_examples(self.inputs)

    def take(self, rows: np.ndarray) -> Self:
        targets, layout = (None if x is None else x[rows] for x in (self.targets, self.layout))
        inputs = [each.take(rows) for each in self.inputs]
        return replace(self, inputs=inputs, targets=targets, layout=layout)


@dataclass(frozen=True)
class Frozen:
    """Examples as the encoder gives them to a head."""

    vectors: list[Tensor]  # For each of the head's inputs, [examples, width].
    targets: np.ndarray
    weights: np.ndarray | None
    is_unseen: np.ndarray | None = None  # Where the encoder has trained on the others.


# Changes the weights of a head, which is in evaluation mode and on the host.
Fit = Callable[[Any, Frozen], None]


@dataclass(frozen=True)
class HeadSpec(ABC):
    """What rebuilds a task's head. A saved model stores its fields.

    A batch may be empty, as under ZeRO every rank must take part in every pass.
    """

    task: Task

    # The settings of a task that it has a use for, among those that only some heads have.
    settings: ClassVar[tuple[str, ...]] = ()
    pipeline: ClassVar[str] = "text-classification"  # As the Hub names the job.
    # For the automatic recipe.
    fits_frozen_vectors: ClassVar[bool] = False
    highest_rate: ClassVar[float] = math.inf
    doubles_the_rate: ClassVar[bool] = False
    passes: ClassVar[int] = 1  # For each that classes would get.

    @classmethod
    @abstractmethod
    def chosen(cls, task: Task, choices: Choices) -> Self: ...

    def problem(self, choices: Choices) -> str | None:
        """Why those choices do not go together for this task, if they do not."""
        unused = (name for name in _OF_SOME_HEADS if name not in self.settings)
        if name := choices.first_stated(*unused):
            return f"{name} does not apply to the kind {self.task.kind.name}"
        return None

    @abstractmethod
    def build_head(self, width: int, dropout: float, config: Any) -> nn.Module:
        """`config` is the encoder's."""

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        """The head of a model of transformers, as it would serve that task. Raises `Unsuited`."""
        raise Unsuited(ANOTHER_KIND)

    def stock_state(self, name: str, model: MultitaskModel) -> dict[str, Tensor]:
        """The weights of a head from `of_stock`, under our names."""
        return {}

    def kept_for(self, task: Task, loss: str | None, is_stock: bool, may_widen: bool) -> Kept:
        """How this head goes on in another task of its class. `loss` is the user's choice. With
        `may_widen`, the task gains the labels that it lacks. Raises `Unsuited`."""
        return Kept(self, task.kind)

    @property
    def shape_settings(self) -> dict[str, Any]:
        """Those that a task must have to go on from this head."""
        return {}

    def start(self, name: str, model: MultitaskModel, notes: list[str]) -> None:
        """Gives a new head whatever the starting model of that name has for it."""
        return

    def start_at_frequencies(self, head: Any, examples: Examples) -> None:
        """Sets a new head's biases from its training examples."""
        return

    @property
    def starts_trained(self) -> bool:
        return False

    @property
    def separate(self) -> bool:
        """Whether each text of an example is encoded by itself, as in a bi-encoder."""
        return False

    @property
    def compares_vectors(self) -> bool:
        """Whether the head only measures how alike two vectors are, so that they suit a search."""
        return False

    @property
    def vector_pooling(self) -> str:
        """How `embed` pools for this task."""
        return "mean"

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Encoded:
        """`texts` has a list for each text column."""
        groups = column_groups(list(texts), self.separate)
        return Encoded([tokeniser(columns) for columns in groups], targets)

    @classmethod
    def automatic(cls, task: Task, choices: Choices, examples: int) -> dict[str, Any]:
        """The settings of a new head that the automatic recipe takes, given the user's choices."""
        return {}

    def frozen_fit(self, is_untrained: bool) -> Fit | None:
        """None if this head cannot be fitted to frozen vectors."""
        return None

    def softened(self, head: Any, frozen: Frozen) -> dict[str, Tensor]:
        """Those of a fitted head's weights that training should start from in their place."""
        return {}

    def example_weights(self, targets: np.ndarray, choices: Choices) -> np.ndarray | None:
        """Of each training example's loss, if they differ. Their mean is 1."""
        return None

    def for_training(self, encoded: Encoded) -> Encoded:
        """The rows that batches are drawn from, such as each window of a long text."""
        return encoded

    @property
    def examples_a_row(self) -> int:
        """How many places in a batch one of those rows takes."""
        return 1

    def varied(self, batch: Encoded, seed: Sequence[int]) -> Encoded:
        """A training batch, with whatever each step draws anew."""
        return batch

    @abstractmethod
    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """In any shape that the three methods below understand."""

    @abstractmethod
    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        """[examples]"""

    @abstractmethod
    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        """In the form of targets. `outputs` is on the host."""

    def fixed_losses(self, model: MultitaskModel, batch: Encoded) -> Fixed | None:
        """The batch's `losses`, for graph replay. None if they have no such form."""
        return None

    def probabilities(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        """[examples, len(probability_names)]"""
        return np.empty((len(batch.lengths), 0), np.float32)

    @property
    def probability_names(self) -> tuple[str, ...]:
        return ()

    def confidences(self, outputs: Tensor, batch: Encoded) -> np.ndarray | None:
        """What a threshold would be laid on, with an entry for each example."""
        return None

    @property
    def takes_a_threshold(self) -> bool:
        return False

    @property
    def usual_threshold(self) -> str | None:
        """The metric that chooses it, where the task's own would choose none."""
        return None

    def tuned(self, dev: Outcome, metric: str) -> Self:
        """With the threshold that does best on these examples by that metric."""
        return self

    def decided(self, outcome: Outcome) -> Outcome:
        """With the predictions that this head's threshold gives."""
        return outcome

    @property
    def decision(self) -> dict[str, Any]:
        """The threshold, if there is one, for metrics.json."""
        return {}

    def terms(self, encoded: Encoded, rows: np.ndarray) -> int:
        """What a step's summed loss is divided by. A head on tokens counts those."""
        return len(rows)

    def evaluate(self, batches: Iterable[Encoded], infer: Callable[[Encoded], Tensor]) -> Outcome:
        """The one evaluation loop, for a run's dev scores and for a saved model's."""
        parts = []
        for batch in batches:
            assert batch.targets is not None
            outputs = infer(batch).float().cpu()
            predictions = self.predictions(outputs, batch).astype(batch.targets.dtype)
            losses = self.losses(outputs, batch).to(torch.float64).numpy()
            confidences = self.confidences(outputs, batch)
            parts.append(Outcome(self.task.metric, batch.targets, predictions, losses, confidences))
        return Outcome.joined(parts)

    def exporter(self, saved: "Saved") -> Exporter:
        raise InputError(f"{self.task.name} has no stock form")

    @property
    def padded_inputs(self) -> int:
        """How many batches of tokens its ONNX graph takes."""
        return 1

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        """Those of its ONNX graph, by name."""
        raise InputError(f"{self.task.name} has no ONNX form")

    def onnx_program(self, wording: Wording | None) -> str:
        """Lines that set `prediction` with a `session`, a `tokenizer` and its `options`. `wording`
        is that of a sentence-transformers model."""
        raise InputError(f"{self.task.name} has no ONNX form")

    def unknown_part(self) -> str | None:
        """One that a script must register before the head can be built."""
        return None

    def stored(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return own | {"task": self.task.stored()}


Model = MultitaskModel[HeadSpec]
