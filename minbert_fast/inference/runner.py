"""Runs a saved model on texts, a chunk at a time, so that memory stays flat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.rows import Tally
from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import cut_examples
from minbert_fast.data.wording import Wording
from minbert_fast.encoder.grouped import stock_note
from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.inference.loading import load_model
from minbert_fast.kinds.baseline import best_constant
from minbert_fast.kinds.head import Encoded, Model
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import RunningScore
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.ops._linear import check_int8_runs
from minbert_fast.ops.cards import default_device

Item = TypeVar("Item")
Texts = Sequence[str]  # Of one example.
Numbered = tuple[int, Texts]  # With its line in a file, or its index in a list.

_CHUNK = 512
_PRECISIONS = ("fp32", "bf16", "int8")


class Answers(NamedTuple):
    predictions: np.ndarray  # As the training data spelt its labels.
    probabilities: np.ndarray  # With no columns where the head gives none.


class Embedder(NamedTuple):
    vectors: Callable[[Sequence[Numbered]], np.ndarray]
    width: int
    max_length: int


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    while chunk := list(islice(rest, _CHUNK)):
        yield chunk


class Runner:
    def __init__(
        self,
        folder: Path,
        device: torch.device | str | None,
        precision: str,
        trusts_code: bool = False,
    ) -> None:
        if precision not in _PRECISIONS:
            raise InputError(f"precision is {precision!r}; expected fp32, bf16 or int8")
        self.saved = load_model(folder.expanduser(), trusts_code)
        self.model = self.saved.model.to(device or default_device())
        self._is_bf16 = precision == "bf16"
        if precision == "int8":
            check_int8_runs(self.model.device)
            self.model.use_int8()
        if reason := self.model.stock_reason:
            warn_fallback(stock_note(reason))
        self.cut = Tally()  # The examples that were too long, by the numbers given for them.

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

    def pooling(self, task: str | None) -> str:
        """By default a bi-encoder's, and first of all one that compares the vectors themselves.
        Failing that, a sentence-transformers model's own."""
        if task is not None:
            return self.model.specs[self.choose(task)].vector_pooling
        specs = [spec for spec in self.model.specs.values() if spec.separate]
        specs.sort(key=lambda spec: not spec.compares_vectors)
        if specs:
            return specs[0].vector_pooling
        return SENTENCE if self.model.sentence else "mean"

    def embedder(self, pooling: str, prompt_name: str | None) -> Embedder:
        """Raises at once if the model has no such prompt."""
        own, tokeniser = self.model.sentence, self._tokeniser()
        if pooling == SENTENCE and own:
            pool, wording = own.pooling(prompt_name), own.layout.wording(prompt_name)
            tokeniser = Tokeniser(tokeniser.tokenizer, own.layout.max_length)
        elif prompt_name is None:
            pool, wording = self.model.pooling(pooling), Wording()
        else:
            raise InputError(f"prompts go with the pooling {SENTENCE}, and this pools by {pooling}")

        def vectors(examples: Sequence[Numbered]) -> np.ndarray:
            batches = self._batches(examples, lambda _, x: Encoded([tokeniser([wording(*x)])]))
            parts = [self._infer(lambda m, x: m.pool([(x.inputs[0], pool)])[0], x) for x in batches]
            return torch.cat(parts).numpy()

        return Embedder(vectors, self.model.width(pooling), tokeniser.max_length)

    def answers(self, task: str, examples: Sequence[Numbered]) -> Answers:
        spec = self.model.specs[task]
        if not examples:
            nothing = np.empty((0, len(spec.probability_names)), np.float32)
            return Answers(spec.task.kind.decode(spec.task.kind.stack([])), nothing)
        predictions, probabilities = [], []
        for batch in self._batches(examples, partial(spec.encode, targets=None)):
            outputs = self._infer(spec.outputs, batch)
            predictions.append(spec.predictions(outputs, batch))
            probabilities.append(spec.probabilities(outputs, batch))
        decoded = spec.task.kind.decode(np.concatenate(predictions))
        return Answers(decoded, np.concatenate(probabilities))

    def evaluate(self, task: str, examples: Iterable[tuple[Numbered, Any]]) -> dict[str, float]:
        """`examples` come with their targets."""
        spec, kind = self.model.specs[task], self.task(task).kind
        scores, count, total_loss = list(map(RunningScore, kind.metrics)), 0, 0.0
        labels = []
        for chunk in chunks(examples):
            texts, targets = zip(*chunk, strict=True)
            labels.append(kind.stack(targets))
            batches = self._batches(texts, partial(spec.encode, targets=labels[-1]))
            outcome = spec.evaluate(batches, partial(self._infer, spec.outputs))
            for score in scores:
                score.add(outcome)
            count, total_loss = count + len(outcome), total_loss + float(outcome.losses.sum())
        by_name = {score.metric.name: score.value for score in scores}
        whole, name = np.concatenate(labels), spec.task.metric.name
        if constant := best_constant(spec.task, whole, whole):
            by_name[f"constant_{name}"] = constant["scores"][name]
        return {"examples": count, **by_name, "loss": total_loss / count}

    def _tokeniser(self) -> Tokeniser:
        wording = self.model.sentence.layout.wording() if self.model.sentence else Wording()
        return Tokeniser(self.saved.tokenizer, self.saved.max_length, wording=wording)

    def _batches(
        self, examples: Sequence[Numbered], encode: Callable[[Tokeniser, list[list[str]]], Encoded]
    ) -> Iterator[Encoded]:
        numbers, texts = zip(*examples, strict=True)
        columns = [list(column) for column in zip(*texts, strict=True)]
        encoded = encode(self._tokeniser(), columns)
        for row in cut_examples(encoded.inputs):
            self.cut.add(numbers[row])
        budget = BATCH_TOKENS.get(self.model.device.type, BATCH_TOKENS["cpu"])
        return map(encoded.take, by_token_budget(np.arange(len(numbers)), encoded.lengths, budget))

    def _infer(self, compute: Callable[[Model, Encoded], Tensor], batch: Encoded) -> Tensor:
        with torch.no_grad(), torch.autocast(self.model.device.type, torch.bfloat16, self._is_bf16):
            outputs = compute(self.model, batch).float().cpu()
        if not outputs.isfinite().all():
            raise InputError("the model's outputs are not finite; train it again at a lower rate")
        return outputs
