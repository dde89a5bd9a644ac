"""Runs a saved model on texts, a chunk at a time, so that memory stays flat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.documents import Documents
from minbert_fast.data.rows import Tally
from minbert_fast.data.sampling import BATCH_TOKENS, by_token_budget
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.wording import Wording
from minbert_fast.encoder.grouped import stock_note
from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.inference.loading import load_model
from minbert_fast.kinds.baseline import best_constant, scores_of
from minbert_fast.kinds.head import Encoded, HeadSpec, Model
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import RunningScore
from minbert_fast.kinds.retrieval.head import Prompted, RetrievalHead, hits
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.ops._linear import check_int8_runs
from minbert_fast.ops.cards import default_device
from minbert_fast.progress import counting

Item = TypeVar("Item")
Texts = Sequence[str]  # Of one example.
Numbered = tuple[int, Texts]  # With its line in a file, or its index in a list.
Encoding = Callable[[Tokeniser, list[list[str]]], Encoded]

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
    cut_documents = 0  # Of a search. An earlier release's pickle has no such count.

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
        searches = (x for x in self.model.specs.values() if isinstance(x, RetrievalHead))
        learnt = next((x.prompts for x in searches if x.pooling == pooling), {})
        prompt = learnt.get(prompt_name or "")
        if pooling == SENTENCE and own:
            lower_case = own.layout.lower_case
            wording = (
                own.layout.wording(prompt_name) if prompt is None else Wording(prompt, lower_case)
            )
            tokeniser = Tokeniser(tokeniser.tokenizer, own.layout.max_length)
        elif prompt_name is None or prompt is not None:
            wording = Wording(prompt or "")
        else:
            raise InputError(f"prompts go with the pooling {SENTENCE}, and this pools by {pooling}")
        pool = self.model.pooling(pooling, wording.prompt)

        def vectors(examples: Sequence[Numbered]) -> np.ndarray:
            batches = self._batches(examples, lambda _, x: Encoded([tokeniser([wording(*x)])]))
            parts = [self._infer(lambda m, x: m.pool([(x.inputs[0], pool)])[0], x) for x in batches]
            return torch.cat(parts).numpy()

        return Embedder(vectors, self.model.width(pooling), tokeniser.max_length)

    def answers(self, task: str, examples: Sequence[Numbered]) -> Answers:
        spec = self.model.specs[task]
        if not examples:
            nothing = np.empty((0, len(spec.probability_names)), np.float32)
            return Answers(spec.task.kind.answers(spec.task.kind.stack([])), nothing)
        predictions, probabilities = [], []
        examples = [(number, spec.task.kind.unlabelled(list(texts))) for number, texts in examples]
        for batch in self._batches(examples, partial(spec.encode, targets=None)):
            outputs = self._infer(spec.outputs, batch)
            predictions.append(spec.predictions(outputs, batch))
            probabilities.append(spec.probabilities(outputs, batch))
        decoded = spec.task.kind.answers(np.concatenate(predictions))
        return Answers(decoded, np.concatenate(probabilities))

    def search(
        self, task: str, queries: Sequence[Numbered], documents: Documents, top: int
    ) -> list[list[dict[str, Any]]]:
        """Each query's nearest documents."""
        spec = self.model.specs[task]
        assert isinstance(spec, RetrievalHead)
        if not queries:
            return []
        encoded = self._encoded(queries, partial(spec.encode, targets=None))
        found = spec.search(encoded, documents, self._tokeniser(), partial(self._sweep, spec), top)
        return [hits(documents, *each) for each in zip(*found, strict=True)]

    def evaluate_rows(self, task: str, rows: CompleteRows) -> tuple[dict[str, float], list[str]]:
        """The scores, and the notes on the rows."""
        spec, kind = self.model.specs[task], self.task(task).kind
        if not isinstance(spec, RetrievalHead):
            stream = (((line, texts), target) for line, texts, target in kind.stream(rows))
            return self.evaluate(task, counting(stream)), rows.notes
        examples = kind.read(rows)
        assert examples.documents is not None
        queries = [
            (line, [str(x)]) for line, x in zip(examples.lines, *examples.texts, strict=True)
        ]
        encoded = self._encoded(queries, partial(spec.encode, targets=examples.labels))
        sweep = partial(self._sweep, spec)
        outcome = spec.searched(encoded, examples.documents, self._tokeniser(), sweep)
        counts = {"examples": len(outcome), "documents": len(examples.documents)}
        scores = scores_of(spec.task, outcome) | {"loss": float(outcome.losses.mean())}
        return counts | scores, examples.notes

    def evaluate(self, task: str, examples: Iterable[tuple[Numbered, Any]]) -> dict[str, float]:
        """`examples` come with their targets."""
        spec, kind = self.model.specs[task], self.task(task).kind
        scores, count, total_loss = list(map(RunningScore, kind.metrics)), 0, 0.0
        labels = []  # For the constant answer, if the kind has one.
        for chunk in chunks(examples):
            texts, targets = zip(*chunk, strict=True)
            stacked = kind.stack(targets)
            if kind.constant_answers(stacked):
                labels.append(stacked)
            batches = self._batches(texts, partial(spec.encode, targets=stacked))
            outcome = spec.evaluate(batches, partial(self._infer, spec.outputs))
            for score in scores:
                score.add(outcome)
            count, total_loss = count + len(outcome), total_loss + float(outcome.losses.sum())
        by_name = {score.metric.name: score.value for score in scores}
        whole, name = np.concatenate(labels or [kind.stack([])]), spec.task.metric.name
        if constant := best_constant(spec.task, whole, whole):
            by_name[f"constant_{name}"] = constant["scores"][name]
        return {"examples": count, **by_name, "loss": total_loss / count}

    def _tokeniser(self) -> Tokeniser:
        wording = self.model.sentence.layout.wording() if self.model.sentence else Wording()
        return Tokeniser(self.saved.tokenizer, self.saved.max_length, wording=wording)

    def _batches(self, examples: Sequence[Numbered], encode: Encoding) -> Iterator[Encoded]:
        return self._in_batches(self._encoded(examples, encode))

    def _encoded(self, examples: Sequence[Numbered], encode: Encoding) -> Encoded:
        numbers, texts = zip(*examples, strict=True)
        encoded = encode(self._tokeniser(), [list(column) for column in zip(*texts, strict=True)])
        for row in encoded.cut_rows:
            self.cut.add(numbers[row])
        return encoded

    def _in_batches(self, encoded: Encoded) -> Iterator[Encoded]:
        budget = BATCH_TOKENS.get(self.model.device.type, BATCH_TOKENS["cpu"])
        lengths = encoded.lengths
        return map(encoded.take, by_token_budget(np.arange(len(lengths)), lengths, budget))

    def _sweep(self, spec: HeadSpec, encoded: Encoded) -> Tensor:
        if isinstance(encoded, Prompted) and encoded.are_documents:
            self.cut_documents += len(encoded.cut_rows)
        return torch.cat([self._infer(spec.outputs, batch) for batch in self._in_batches(encoded)])

    def _infer(self, compute: Callable[[Model, Encoded], Tensor], batch: Encoded) -> Tensor:
        with torch.no_grad(), torch.autocast(self.model.device.type, torch.bfloat16, self._is_bf16):
            outputs = compute(self.model, batch).float().cpu()
        if not outputs.isfinite().all():
            raise InputError("the model's outputs are not finite; train it again at a lower rate")
        return outputs
