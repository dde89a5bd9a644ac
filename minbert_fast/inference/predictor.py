"""`Predictor`: a trained model's face in Python."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minbert_fast.data.columns import Reading
from minbert_fast.data.rows import Tally, cell_text
from minbert_fast.errors import InputError, TruncationWarning, counted
from minbert_fast.inference.export import export_task
from minbert_fast.inference.given import as_table, checked, is_a_row, labelled, rows_of
from minbert_fast.inference.runner import Runner, chunks
from minbert_fast.inference.search import Neighbours, nearest
from minbert_fast.kinds.multi_label.kind import MultiLabel
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.retrieval.files import read_documents
from minbert_fast.kinds.retrieval.kind import Retrieval
from minbert_fast.kinds.structured import Structured, objects

# Strings for a task of one text, pairs of strings for a task of two, or rows with named columns.
Examples = Iterable[str] | Iterable[Sequence[str]] | Iterable[Mapping[str, Any]]


class Predictor:
    """A run's `model/` folder, or a stock model. `task` may be left out where there is only one."""

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        precision: str = "fp32",
        trust_remote_code: bool = False,
    ) -> None:
        self._runner = Runner(Path(folder), device, precision, trust_remote_code)

    @property
    def tasks(self) -> list[str]:
        return list(self._runner.model.specs)

    def classes(self, task: str | None = None) -> list[int] | list[str]:
        """In the order of the columns of `probabilities`. Empty for a score."""
        kind = self._runner.task(self._runner.choose(task)).kind
        if isinstance(kind, MultiLabel):
            return list(kind.names)
        return kind.values.tolist() if isinstance(kind, Classes) else []

    def threshold(self, task: str | None = None) -> float | dict[str, float] | None:
        """The probability from which the positive class is predicted, or each of several labels.
        None if the likelier wins."""
        return self._runner.model.specs[self._runner.choose(task)].decision.get("threshold")

    def predict(
        self, examples: Examples, task: str | None = None, *, corpus: Any = None, top: int = 10
    ) -> np.ndarray:
        """Each example's class, score, labels, entities, answer or masked words. For retrieval,
        the `top` documents of `corpus`, which is a list of texts, a table or a file."""
        known = self._runner.task(task := self._runner.choose(task))
        if isinstance(known.kind, Retrieval) != (corpus is not None):
            raise InputError(
                f"corpus goes with retrieval, and {task} is of the kind {known.kind.name}"
            )
        if corpus is None:
            return self._read("predictions", examples, task)
        documents, notes = read_documents(as_table(corpus), Reading())
        queries = list(checked(examples, known.text_columns[:1]))
        found = self._runner.search(task, queries, documents, top)
        self._warn(stacklevel=3, notes=notes)
        return objects(found)

    def probabilities(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """[examples, classes]"""
        if not self._runner.model.specs[task := self._runner.choose(task)].probability_names:
            kind = self._runner.task(task).kind
            gives = kind.summary if isinstance(kind, Structured) else "a score"
            raise InputError(f"the {task} head gives {gives}, not probabilities; use predict")
        return self._read("probabilities", examples, task)

    def evaluate(
        self, examples: Examples, labels: Iterable[Any] | None = None, task: str | None = None
    ) -> dict[str, float]:
        """The number of examples, every score of the task's kind, and their mean loss."""
        task = self._runner.choose(task)
        known = self._runner.task(task)
        texts, values = list(checked(examples, known.text_columns, known.kind)), []
        if isinstance(known.kind, Structured):
            result, notes = self._runner.evaluate_rows(task, labelled(known, texts, labels))
            self._warn(stacklevel=3, notes=notes)
            return result
        for index, label in enumerate(rows_of(() if labels is None else labels)):
            cell = label[0] if is_a_row(label) and len(label) == 1 else label
            if (value := known.kind.parse(cell_text(cell))) is None:
                raise InputError(f"label {index} is {label!r}; expected {known.kind}")
            values.append(value)
        if not texts or len(texts) != len(values):
            raise InputError(f"got {len(texts)} examples and {len(values)} labels")
        result = self._runner.evaluate(task, zip(texts, values, strict=True))
        self._warn(stacklevel=3)
        return result

    def embed(
        self, texts: Iterable[str], task: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """[texts, width], pooled as `task` does. A sentence-transformers model puts its default
        prompt before each text, or the one that is named."""
        embedder = self._runner.embedder(self._runner.pooling(task), prompt_name)
        parts = [np.empty((0, embedder.width), np.float32)]
        parts += map(embedder.vectors, chunks(checked(texts, ("text",))))
        self._warn(stacklevel=3, limit=embedder.max_length)
        return np.concatenate(parts)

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

    def export(self, folder: str | PathLike[str], task: str | None = None) -> str:
        """Saves a task as a stock model. Returns a program that uses it."""
        return export_task(self._runner.saved, self._runner.choose(task), Path(folder))

    def _read(self, field: str, examples: Examples, task: str) -> np.ndarray:
        runner = self._runner
        parts = chunks(checked(examples, runner.task(task).text_columns, runner.task(task).kind))
        found = [getattr(runner.answers(task, part), field) for part in parts]
        self._warn(stacklevel=4)
        return np.concatenate(found) if found else getattr(runner.answers(task, []), field)

    def _warn(self, stacklevel: int, limit: int | None = None, notes: Sequence[str] = ()) -> None:
        for note in notes:
            warnings.warn(f"minbert_fast: {note}", stacklevel=stacklevel)
        count = self._runner.cut.count + self._runner.cut_documents
        self._runner.cut, self._runner.cut_documents = Tally(), 0
        if count:
            limit = limit or self._runner.saved.max_length
            note = f"cut {counted(count, 'text')} to {limit} tokens"
            warnings.warn(f"minbert_fast: {note}", TruncationWarning, stacklevel=stacklevel)
