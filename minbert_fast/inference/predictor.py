"""`Predictor`: a trained model's face in Python."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minbert_fast.data.columns import Reading
from minbert_fast.data.rows import cell_text
from minbert_fast.errors import InputError, TruncationWarning, counted
from minbert_fast.inference.given import as_table, checked, is_a_row, labelled, rows_of
from minbert_fast.inference.overlap import chunks
from minbert_fast.inference.runner import Runner
from minbert_fast.inference.search import Neighbours, nearest
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.retrieval.files import read_documents
from minbert_fast.kinds.retrieval.kind import Retrieval
from minbert_fast.kinds.structured import Structured, objects

# Strings for a task of one text, pairs of strings for a task of two, or rows with named columns.
Examples = Iterable[str] | Iterable[Sequence[str]] | Iterable[Mapping[str, Any]]


class Predictor:
    """A run's `model/` folder, or a stock model. `task` may be left out where there is only one.

    Several threads may call it at once, and it works after a fork.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        precision: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        self._runner = Runner(Path(folder), device, precision, trust_remote_code)

    @property
    def tasks(self) -> list[str]:
        return list(self._runner.model.specs)

    def classes(self, task: str | None = None) -> list[int] | list[str]:
        """In the order of the columns of `probabilities`. Empty for a score."""
        runner = self._runner.fresh()
        kind = runner.task(runner.choose(task)).kind
        if isinstance(kind, MultiLabel):
            return list(kind.names)
        return kind.values.tolist() if isinstance(kind, Classes) else []

    def threshold(self, task: str | None = None) -> float | dict[str, float] | None:
        """The probability from which the positive class is predicted, or each of several labels.
        None if the likelier wins."""
        runner = self._runner.fresh()
        return runner.spec(runner.choose(task)).decision.get("threshold")

    def predict(
        self, examples: Examples, task: str | None = None, *, corpus: Any = None, top: int = 10
    ) -> np.ndarray:
        """Each example's class, score, labels, entities, answer or masked words. For retrieval,
        the `top` documents of `corpus`, which is a list of texts, a table or a file."""
        runner, known, examples = self._begin(task, examples)
        if isinstance(known.kind, Retrieval) != (corpus is not None):
            raise InputError(
                f"corpus goes with retrieval, and {known.name} is of the kind {known.kind.name}"
            )
        if corpus is None:
            return _read(runner, "predictions", examples, known)
        documents, notes = read_documents(as_table(corpus), Reading())
        queries = list(checked(examples, known.text_columns[:1]))
        found = runner.search(known.name, queries, documents, top)
        _warn(runner, stacklevel=3, notes=notes)
        return objects(found)

    def probabilities(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """[examples, classes]"""
        runner, known, examples = self._begin(task, examples)
        if not runner.spec(known.name).probability_names:
            gives = known.kind.summary if isinstance(known.kind, Structured) else "a score"
            raise InputError(f"the {known.name} head gives {gives}, not probabilities; use predict")
        return _read(runner, "probabilities", examples, known)

    def evaluate(
        self, examples: Examples, labels: Iterable[Any] | None = None, task: str | None = None
    ) -> dict[str, float]:
        """The number of examples, every score of the task's kind, and their mean loss."""
        runner, known, examples = self._begin(task, examples)
        texts, values = list(checked(examples, known.text_columns, known.kind)), []
        if isinstance(known.kind, Structured):
            result, notes = runner.evaluate_rows(known.name, labelled(known, texts, labels))
            _warn(runner, stacklevel=3, notes=notes)
            return result
        for index, label in enumerate(rows_of(() if labels is None else labels)):
            cell = label[0] if is_a_row(label) and len(label) == 1 else label
            if (value := known.kind.parse(cell_text(cell))) is None:
                raise InputError(f"label {index} is {label!r}; expected {known.kind}")
            values.append(value)
        if not texts or len(texts) != len(values):
            raise InputError(f"got {len(texts)} examples and {len(values)} labels")
        result = runner.evaluate(known.name, zip(texts, values, strict=True))
        _warn(runner, stacklevel=3)
        return result

    def embed(
        self, texts: Iterable[str], task: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """[texts, width], pooled as `task` does. A sentence-transformers model puts its default
        prompt before each text, or the one that is named."""
        runner = self._runner.fresh()
        embedder = runner.embedder(runner.pooling(task), prompt_name)
        parts = [x for _, x in runner.vectors(embedder, chunks(checked(texts, ("text",))))]
        _warn(runner, stacklevel=3, limit=embedder.max_length)
        return np.concatenate([np.empty((0, embedder.width), np.float32), *parts])

    def search(
        self,
        queries: Iterable[str],
        vectors: np.ndarray | str | PathLike[str],
        top: int = 10,
        task: str | None = None,
        prompt_name: str | None = None,
    ) -> Neighbours:
        """The rows of `vectors` nearest to each query, and their cosines. `vectors` is what `embed`
        gave, or its .npy file, which is read a block at a time."""
        return nearest(self.embed(queries, task, prompt_name), vectors, top)

    def export(
        self, folder: str | PathLike[str], task: str | None = None, format: str = "stock"
    ) -> str:
        """Saves a task as a stock model, or as "onnx". Returns a program that uses it."""
        from minbert_fast.inference.export import export_task

        runner = self._runner.fresh()
        return export_task(runner.saved, runner.spec(runner.choose(task)), Path(folder), format)

    def _begin(self, task: str | None, examples: Any) -> tuple[Runner, Task, Any]:
        """A stock classifier reads one text or two, as the first example has them."""
        runner, first = self._runner.fresh(), examples
        if runner.saved.readings and isinstance(examples, Iterator):
            first = list(islice(examples, 1))
            examples = chain(first, examples)

        def fits(reading: Task) -> bool:
            try:
                next(checked(first, reading.text_columns), None)
            except InputError:
                return False
            return True

        return runner, runner.task(runner.choose(task, fits)), examples


def _read(runner: Runner, field: str, examples: Examples, task: Task) -> np.ndarray:
    parts = chunks(checked(examples, task.text_columns, task.kind))
    # With no examples, an empty chunk gives the result its type and shape.
    found = [x for _, x in runner.answers(task.name, chain([next(parts, [])], parts))]
    _warn(runner, stacklevel=4)
    return np.concatenate([getattr(each, field) for each in found])


def _warn(
    runner: Runner, stacklevel: int, limit: int | None = None, notes: Sequence[str] = ()
) -> None:
    for note in notes:
        warnings.warn(f"minbert_fast: {note}", stacklevel=stacklevel)
    if count := runner.cut.count + runner.cut_documents:
        note = f"cut {counted(count, 'text')} to {limit or runner.saved.max_length} tokens"
        warnings.warn(f"minbert_fast: {note}", TruncationWarning, stacklevel=stacklevel)
