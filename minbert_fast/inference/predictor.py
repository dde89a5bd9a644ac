"""`Predictor`: a trained model's face in Python."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minbert_fast.data.rows import Tally, cell_text, whole_characters
from minbert_fast.errors import InputError, TruncationWarning
from minbert_fast.inference.export import export_task
from minbert_fast.inference.runner import Numbered, Runner, chunks
from minbert_fast.inference.search import Neighbours, nearest

# Strings for a task of one text, and pairs of strings for a task of two.
Examples = Iterable[str] | Iterable[Sequence[str]]


class Predictor:
    """The `model/` folder of a run. `task` may be left out where the model has only one."""

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        precision: str = "fp32",
    ) -> None:
        self._runner = Runner(Path(folder), device, precision)

    @property
    def tasks(self) -> list[str]:
        return list(self._runner.model.specs)

    def classes(self, task: str | None = None) -> list[int] | list[str]:
        """In the order of the columns of `probabilities`. Empty for a score."""
        return self._runner.task(self._runner.choose(task)).labels.values.tolist()

    def predict(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """Each example's class or score."""
        return self._read(self._runner.predictions, examples, self._runner.choose(task))

    def probabilities(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """[examples, classes]"""
        if self._runner.loss(task := self._runner.choose(task)).reads_a_score:
            raise InputError(f"the {task} head gives a score, not probabilities; use predict")
        return self._read(self._runner.probabilities, examples, task)

    def evaluate(
        self, examples: Examples, labels: Iterable[float], task: str | None = None
    ) -> dict[str, float]:
        """The number of examples, their accuracy or Pearson correlation, and their mean loss."""
        task = self._runner.choose(task)
        known = self._runner.task(task)
        texts, values = list(_checked(examples, known.is_pair)), []
        for index, label in enumerate(_rows(labels)):
            cell = label[0] if _is_a_row(label) and len(label) == 1 else label
            if (value := known.labels.parse(cell_text(cell))) is None:
                raise InputError(f"label {index} is {label!r}; expected {known.labels}")
            values.append(value)
        if not texts or len(texts) != len(values):
            raise InputError(f"got {len(texts)} examples and {len(values)} labels")
        result = self._runner.evaluate(task, zip(texts, values, strict=True))
        self._warn(stacklevel=3)
        return result

    def embed(self, texts: Iterable[str], task: str | None = None) -> np.ndarray:
        """[texts, hidden size], pooled as `task` does."""
        runner, pooling = self._runner, self._runner.pooling(task)
        parts = [np.empty((0, runner.width), np.float32)]
        for chunk in chunks(_checked(texts, are_pairs=False)):
            parts.append(runner.vectors(pooling, chunk))
        self._warn(stacklevel=3)
        return np.concatenate(parts)

    def search(
        self,
        queries: Iterable[str],
        vectors: np.ndarray | str | PathLike[str],
        top: int = 10,
        task: str | None = None,
    ) -> Neighbours:
        """The rows of `vectors` nearest to each query, and their cosines. `vectors` is what `embed`
        gave, or its .npy file, which is read a block at a time."""
        return nearest(self.embed(queries, task), vectors, top)

    def export(self, folder: str | PathLike[str], task: str | None = None) -> str:
        """Saves a task as a stock model. Returns a program that uses it."""
        return export_task(self._runner.saved, self._runner.choose(task), Path(folder))

    def _read(
        self, read: Callable[[str, torch.Tensor], np.ndarray], examples: Examples, task: str
    ) -> np.ndarray:
        parts = [read(task, self._runner.outputs(task, []))]
        for chunk in chunks(_checked(examples, self._runner.task(task).is_pair)):
            parts.append(read(task, self._runner.outputs(task, chunk)))
        self._warn(stacklevel=4)
        return np.concatenate(parts)

    def _warn(self, stacklevel: int) -> None:
        count, self._runner.cut = self._runner.cut.count, Tally()
        if count:
            note = f"cut {count} text{'s' * (count > 1)} to {self._runner.saved.max_length} tokens"
            warnings.warn(f"minbert_fast: {note}", TruncationWarning, stacklevel=stacklevel)


def _checked(examples: Any, are_pairs: bool) -> Iterator[Numbered]:
    """Stripped, as the texts of a file are in training."""
    wanted = "a pair of strings" if are_pairs else "a string"
    if isinstance(examples, str):
        raise InputError(f"expected a list, with {wanted} for each example; got one string")
    for index, example in enumerate(_rows(examples)):
        texts = list(example) if _is_a_row(example) else [example]
        if len(texts) != 1 + are_pairs or not all(isinstance(text, str) for text in texts):
            raise InputError(f"example {index} is {example!r:.60}; expected {wanted}")
        yield index, [whole_characters(text.strip()) for text in texts]


def _rows(values: Any) -> Iterable[Any]:
    """A table or a dict iterates over its columns' names, which must not pass for texts."""
    if hasattr(values, "itertuples"):  # pandas.
        return values.itertuples(index=False, name=None)
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise InputError(f"got a {type(values).__name__}; give a list, with an item for each row")
    return values


def _is_a_row(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray)
