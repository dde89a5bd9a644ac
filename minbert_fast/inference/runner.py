"""Runs a saved model on texts, a chunk at a time, so that memory stays flat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from minbert_fast.course.tasks import Task
from minbert_fast.data.rows import Tally
from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.data.tokenising import tokenise
from minbert_fast.data.tokens import Sequences, column_groups, cut_examples, example_lengths
from minbert_fast.errors import InputError
from minbert_fast.kinds.metrics import RunningScore
from minbert_fast.kinds.one_label.losses import Loss
from minbert_fast.model.heads import HEADS
from minbert_fast.model.saving import load_model

Item = TypeVar("Item")
Texts = Sequence[str]  # Of one example.
Numbered = tuple[int, Texts]  # With its line in a file, or its index in a list.

_CHUNK = 512
_PRECISIONS = ("fp32", "bf16")


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    while chunk := list(islice(rest, _CHUNK)):
        yield chunk


class Runner:
    def __init__(self, folder: Path, device: torch.device | str | None, precision: str) -> None:
        if precision not in _PRECISIONS:
            raise InputError(f"precision is {precision!r}; expected {' or '.join(_PRECISIONS)}")
        self.saved = load_model(folder.expanduser())
        self.model = self.saved.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._is_bf16 = precision == "bf16"
        self.cut = Tally()  # The examples that were too long, by the numbers given for them.

    @property
    def width(self) -> int:
        return self.model.bert.config.hidden_size

    def choose(self, task: str | None) -> str:
        tasks = list(self.model.specs)
        if task is None and len(tasks) == 1:
            return tasks[0]
        if task is None or task not in tasks:
            fault = "name a task" if task is None else f"the model has no task {task}"
            raise InputError(f"{fault}; it has {', '.join(tasks)}")
        return task

    def task(self, name: str) -> Task:
        return self.model.specs[name].task

    def loss(self, task: str) -> Loss:
        return self.model.specs[task].build_loss()

    def pooling(self, task: str | None) -> str:
        """By default a bi-encoder's, and first of all one that compares the vectors themselves."""
        if task is not None:
            return self.model.specs[self.choose(task)].pooling
        specs = [spec for spec in self.model.specs.values() if HEADS[spec.head].separate]
        specs.sort(key=lambda spec: HEADS[spec.head].has_layers)
        return specs[0].pooling if specs else "mean"

    def outputs(self, task: str, examples: Sequence[Numbered]) -> Tensor:
        """The head's logits or score for each example."""
        if not examples:
            return torch.empty(0, self.loss(task).outputs)
        is_separate = HEADS[self.model.specs[task].head].separate
        return self._run(partial(self.model.outputs, task), examples, is_separate)

    def predictions(self, task: str, outputs: Tensor) -> np.ndarray:
        """As the training data spelt its labels."""
        return self.task(task).labels.decode(self.loss(task).predict(outputs).numpy())

    def probabilities(self, task: str, outputs: Tensor) -> np.ndarray:
        """[examples, classes], or no columns where the head gives a score."""
        loss = self.loss(task)
        logits = loss.class_logits(outputs)
        has_them = not loss.reads_a_score and logits.shape[1] == loss.labels.classes
        return (logits.softmax(1) if has_them else logits[:, :0]).numpy()

    def vectors(self, pooling: str, examples: Sequence[Numbered]) -> np.ndarray:
        return self._run(lambda each: self.model.pool([(each[0], pooling)])[0], examples).numpy()

    def evaluate(self, task: str, examples: Iterable[tuple[Numbered, float]]) -> dict[str, float]:
        metric, loss = self.task(task).metric, self.loss(task)
        score, total_loss = RunningScore(metric), 0.0
        for chunk in chunks(examples):
            texts, values = zip(*chunk, strict=True)
            outputs, labels = self.outputs(task, texts), np.array(values)
            score.add(labels, loss.predict(outputs).numpy())
            total_loss += loss(outputs, torch.from_numpy(labels).float()).sum().item()
        return {"examples": score.count, metric: score.value, "loss": total_loss / score.count}

    def _run(
        self,
        compute: Callable[[list[Sequences]], Tensor],
        examples: Sequence[Numbered],
        is_separate: bool = False,
    ) -> Tensor:
        numbers, texts = zip(*examples, strict=True)
        columns = [list(column) for column in zip(*texts, strict=True)]
        groups = column_groups(columns, is_separate)
        inputs = [tokenise(self.saved.tokenizer, each, self.saved.max_length) for each in groups]
        for row in cut_examples(inputs):
            self.cut.add(numbers[row])
        lengths, kind = example_lengths(inputs), self.model.device.type
        budget = BATCH_TOKENS.get(kind, BATCH_TOKENS["cpu"])
        with torch.no_grad(), torch.autocast(kind, torch.bfloat16, self._is_bf16):
            parts = [
                compute([each.take(rows) for each in inputs]).float()
                for rows in by_token_budget(np.arange(len(lengths)), lengths, budget)
            ]
        if not (outputs := torch.cat(parts).cpu()).isfinite().all():
            raise InputError("the model's outputs are not finite; train it again at a lower rate")
        return outputs
