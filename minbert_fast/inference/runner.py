"""Runs a saved model on texts, a chunk at a time, so that memory stays flat."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.documents import Documents
from minbert_fast.data.rows import Tally
from minbert_fast.data.sampling import BATCH_TOKENS, FROZEN_BATCH_TOKENS, by_token_budget
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.wording import Wording
from minbert_fast.encoder.grouped import stock_note
from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.inference.loading import load_model
from minbert_fast.inference.overlap import chunks, prepared
from minbert_fast.kinds.baseline import best_constant, scores_of
from minbert_fast.kinds.head import Encoded, HeadSpec, Model
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import RunningScore
from minbert_fast.kinds.retrieval.head import Prompted, RetrievalHead, hits
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.ops import backend, torch_internals
from minbert_fast.ops._linear import check_int8_runs
from minbert_fast.ops.cards import default_device
from minbert_fast.progress import counting

Texts = Sequence[str]  # Of one example.
Numbered = tuple[int, Texts]  # With its line in a file, or its index in a list.
Encoding = Callable[[Tokeniser, list[list[str]]], Encoded]
Selection = Callable[[Any], Sequence[Numbered]]  # The examples of a chunk.

_PRECISIONS = {
    "auto": torch.float32,  # Nothing less keeps a model's results.
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}


class Answers(NamedTuple):
    predictions: np.ndarray  # As the training data spelt its labels.
    probabilities: np.ndarray  # With no columns where the head gives none.


class Embedder(NamedTuple):
    encode: Encoding
    compute: Callable[[Model, Encoded], Tensor]
    width: int
    max_length: int


class Runner:
    """It counts what it cuts, so each call that may run beside another takes a `fresh` one."""

    # An earlier release's pickle lacks these.
    cut_documents, _is_fp16 = 0, False
    _reading: HeadSpec | None = None

    def __init__(
        self,
        folder: Path,
        device: torch.device | str | None,
        precision: str,
        trusts_code: bool = False,
        needs_head: bool = True,
    ) -> None:
        if precision not in _PRECISIONS:
            raise InputError(f"precision is {precision!r}; expected auto, fp32, bf16, fp16 or int8")
        device = torch.device(device or default_device())
        if precision == "fp16" and device.type == "cpu":
            raise InputError("fp16 needs a GPU; on a CPU, use fp32, bf16 or int8")
        self.saved = load_model(folder.expanduser(), trusts_code, needs_head)
        self.model = self.saved.model.to(device)
        self._is_bf16, self._is_fp16 = precision == "bf16", precision == "fp16"
        if precision == "int8":
            check_int8_runs(device)
            self.model.use_int8()
        torch_internals.let_threads_survive_forks()
        obstacle = self.model.freeze(_PRECISIONS[precision])
        if reason := self.model.stock_reason:
            warn_fallback(stock_note(reason))
        elif obstacle and device.type == "cpu" and backend.choose(device).name == backend.CPU:
            warn_fallback(f"predicting without packed weights, because {obstacle}")
        self.cut = Tally()  # The examples that were too long, by the numbers given for them.

    def fresh(self) -> Self:
        """With the same model."""
        other = copy.copy(self)
        other.cut, other.cut_documents = Tally(), 0
        return other

    def choose(self, task: str | None, suitability: Callable[[Task], int] = lambda _: 0) -> str:
        """A stock classifier takes the reading that suits the input best. There, `task` may name
        a kind."""
        tasks = list(self.model.specs)
        if readings := self.saved.readings:
            if named := [x for x in readings if task in (None, x.task.name, x.task.kind.name)]:
                self._reading = max(named, key=lambda spec: suitability(spec.task))
                return tasks[0]
            tasks = list(dict.fromkeys(x.task.kind.name for x in readings))
        if task is None and len(tasks) == 1:
            return tasks[0]
        if task is None or task not in tasks:
            fault = "name a task" if task is None else f"the model has no task {task}"
            raise InputError(f"{fault}; it has {', '.join(tasks)}")
        return task

    def spec(self, task: str) -> HeadSpec:
        return self._reading or self.model.specs[task]

    def task(self, name: str) -> Task:
        return self.spec(name).task

    def pooling(self, task: str | None) -> str:
        """By default a bi-encoder's, and first of all one that compares the vectors themselves.
        Failing that, a sentence-transformers model's own."""
        if task is not None:
            return self.spec(self.choose(task)).vector_pooling
        specs = [spec for spec in self.model.specs.values() if spec.separate]
        specs.sort(key=lambda spec: not spec.compares_vectors)
        if specs:
            return specs[0].vector_pooling
        return SENTENCE if self.model.sentence else "mean"

    def embedder(self, pooling: str, prompt_name: str | None) -> Embedder:
        """Raises at once if the model has no such prompt."""
        own, tokeniser = self.model.sentence, self.tokeniser()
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
        return Embedder(
            lambda _, columns: Encoded([tokeniser([wording(*columns)])]),
            lambda model, batch: model.pool([(batch.inputs[0], pool)])[0],
            self.model.width(pooling),
            tokeniser.max_length,
        )

    def vectors[Item](
        self, embedder: Embedder, parts: Iterable[list[Item]], select: Selection = list
    ) -> Iterator[tuple[list[Item], np.ndarray]]:
        for part, encoded in prepared(parts, lambda x: self._encoded(select(x), embedder.encode)):
            found = [self.infer(embedder.compute, x).numpy() for x in self._in_batches(encoded)]
            yield part, np.concatenate(found)

    def answers[Item](
        self, task: str, parts: Iterable[list[Item]], select: Selection = list
    ) -> Iterator[tuple[list[Item], Answers]]:
        spec, kind = self.spec(task), self.task(task).kind

        def encode(part: list[Item]) -> Encoded | None:
            examples = [(number, kind.unlabelled(list(texts))) for number, texts in select(part)]
            return self._encoded(examples, partial(spec.encode, targets=None)) if examples else None

        for part, encoded in prepared(parts, encode):
            predictions, probabilities = [], []
            for batch in self._in_batches(encoded) if encoded else ():
                outputs = self.infer(spec.outputs, batch)
                predictions.append(spec.predictions(outputs, batch))
                probabilities.append(spec.probabilities(outputs, batch))
            nothing = np.empty((0, len(spec.probability_names)), np.float32)
            decoded = kind.answers(np.concatenate(predictions or [kind.stack([])]))
            yield part, Answers(decoded, np.concatenate(probabilities or [nothing]))

    def search(
        self, task: str, queries: Sequence[Numbered], documents: Documents, top: int
    ) -> list[list[dict[str, Any]]]:
        """Each query's nearest documents."""
        spec = self.spec(task)
        assert isinstance(spec, RetrievalHead)
        if not queries:
            return []
        encoded = self._encoded(queries, partial(spec.encode, targets=None))
        found = spec.search(encoded, documents, self.tokeniser(), partial(self._sweep, spec), top)
        return [hits(documents, *each) for each in zip(*found, strict=True)]

    def evaluate_rows(self, task: str, rows: CompleteRows) -> tuple[dict[str, float], list[str]]:
        """The scores, and the notes on the rows."""
        spec, kind = self.spec(task), self.task(task).kind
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
        outcome = spec.searched(encoded, examples.documents, self.tokeniser(), sweep)
        counts = {"examples": len(outcome), "documents": len(examples.documents)}
        scores = scores_of(spec.task, outcome) | {"loss": float(outcome.losses.mean())}
        return counts | scores, examples.notes

    def evaluate(self, task: str, examples: Iterable[tuple[Numbered, Any]]) -> dict[str, float]:
        """`examples` come with their targets."""
        spec, kind = self.spec(task), self.task(task).kind
        scores, count, total_loss = list(map(RunningScore, kind.metrics)), 0, 0.0
        labels = []  # For the constant answer, if the kind has one.

        def encode(chunk: list[tuple[Numbered, Any]]) -> Encoded:
            texts, targets = zip(*chunk, strict=True)
            if kind.constant_answers(stacked := kind.stack(targets)):
                labels.append(stacked)
            return self._encoded(texts, partial(spec.encode, targets=stacked))

        for _, encoded in prepared(chunks(examples), encode):
            outcome = spec.evaluate(self._in_batches(encoded), partial(self.infer, spec.outputs))
            for score in scores:
                score.add(outcome)
            count, total_loss = count + len(outcome), total_loss + float(outcome.losses.sum())
        by_name = {score.metric.name: score.value for score in scores}
        whole, name = np.concatenate(labels or [kind.stack([])]), spec.task.metric.name
        if constant := best_constant(spec.task, whole, whole):
            by_name[f"constant_{name}"] = constant["scores"][name]
        return {"examples": count, **by_name, "loss": total_loss / count}

    def tokeniser(self) -> Tokeniser:
        wording = self.model.sentence.layout.wording() if self.model.sentence else Wording()
        return Tokeniser(self.saved.tokenizer, self.saved.max_length, wording=wording)

    def infer(self, compute: Callable[[Model, Encoded], Tensor], batch: Encoded) -> Tensor:
        dtype = torch.float16 if self._is_fp16 else torch.bfloat16
        cast = torch.autocast(self.model.device.type, dtype, self._is_bf16 or self._is_fp16)
        with torch.no_grad(), cast:
            outputs = compute(self.model, batch).float().cpu()
        if not np.isfinite(outputs.numpy()).all():
            advice = "use bf16 or fp32" if self._is_fp16 else "train it again at a lower rate"
            raise InputError(f"the model's outputs are not finite; {advice}")
        return outputs

    def _encoded(self, examples: Sequence[Numbered], encode: Encoding) -> Encoded:
        numbers, texts = zip(*examples, strict=True)
        encoded = encode(self.tokeniser(), [list(column) for column in zip(*texts, strict=True)])
        for row in encoded.cut_rows:
            self.cut.add(numbers[row])
        return encoded

    def _in_batches(self, encoded: Encoded) -> Iterable[Encoded]:
        if len(lengths := encoded.lengths) == 1:
            return [encoded]
        budget = BATCH_TOKENS.get(self.model.device.type, BATCH_TOKENS["cpu"])
        if self.model.is_frozen:
            budget = FROZEN_BATCH_TOKENS
        return map(encoded.take, by_token_budget(np.arange(len(lengths)), lengths, budget))

    def _sweep(self, spec: HeadSpec, encoded: Encoded) -> Tensor:
        if isinstance(encoded, Prompted) and encoded.are_documents:
            self.cut_documents += len(encoded.cut_rows)
        return torch.cat([self.infer(spec.outputs, batch) for batch in self._in_batches(encoded)])
