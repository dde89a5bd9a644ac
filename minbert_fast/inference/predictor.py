"""`Predictor`: a trained model's face in Python."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minbert_fast.data.rows import Tally, cell_text, whole_characters
from minbert_fast.data.sources.table import plain_name
from minbert_fast.errors import InputError, TruncationWarning, counted
from minbert_fast.inference.export import export_task
from minbert_fast.inference.runner import Numbered, Runner, chunks
from minbert_fast.inference.search import Neighbours, nearest
from minbert_fast.kinds.one_label.classes import Classes

# Strings for a task of one text, pairs of strings for a task of two, or rows with named columns.
Examples = Iterable[str] | Iterable[Sequence[str]] | Iterable[Mapping[str, Any]]


class Predictor:
    """The `model/` folder of a run. `task` may be left out where the model has only one."""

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
        return kind.values.tolist() if isinstance(kind, Classes) else []

    def threshold(self, task: str | None = None) -> float | None:
        """The probability from which the positive class is predicted. None if the likelier wins."""
        return self._runner.model.specs[self._runner.choose(task)].decision.get("threshold")

    def predict(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """Each example's class or score."""
        return self._read("predictions", examples, self._runner.choose(task))

    def probabilities(self, examples: Examples, task: str | None = None) -> np.ndarray:
        """[examples, classes]"""
        if not self._runner.model.specs[task := self._runner.choose(task)].probability_names:
            raise InputError(f"the {task} head gives a score, not probabilities; use predict")
        return self._read("probabilities", examples, task)

    def evaluate(
        self, examples: Examples, labels: Iterable[float], task: str | None = None
    ) -> dict[str, float]:
        """The number of examples, every score of the task's kind, and their mean loss."""
        task = self._runner.choose(task)
        known = self._runner.task(task)
        texts, values = list(_checked(examples, known.text_columns)), []
        for index, label in enumerate(_rows(labels)):
            cell = label[0] if _is_a_row(label) and len(label) == 1 else label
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
        parts += map(embedder.vectors, chunks(_checked(texts, ("text",))))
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
        parts = chunks(_checked(examples, runner.task(task).text_columns))
        found = [getattr(runner.answers(task, part), field) for part in parts]
        self._warn(stacklevel=4)
        return np.concatenate(found) if found else getattr(runner.answers(task, []), field)

    def _warn(self, stacklevel: int, limit: int | None = None) -> None:
        count, self._runner.cut = self._runner.cut.count, Tally()
        if count:
            limit = limit or self._runner.saved.max_length
            note = f"cut {counted(count, 'text')} to {limit} tokens"
            warnings.warn(f"minbert_fast: {note}", TruncationWarning, stacklevel=stacklevel)


def _checked(examples: Any, columns: Sequence[str]) -> Iterator[Numbered]:
    """Stripped, as the texts of a file are in training. `columns` are the task's."""
    wanted = "a pair of strings" if len(columns) == 2 else "a string"
    if isinstance(examples, str):
        raise InputError(f"expected a list, with {wanted} for each example; got one string")
    if hasattr(examples, "itertuples") and len(examples.columns) > len(columns):
        examples = examples[_named(examples.columns, columns)]
    for index, example in enumerate(_rows(examples)):
        if isinstance(example, Mapping):
            example = [example[name] for name in _named(example, columns)]
        texts = list(example) if _is_a_row(example) else [example]
        if len(texts) != len(columns) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"example {index} is {example!r:.60}; expected {wanted}")
        yield index, [whole_characters(text.strip()) for text in texts]


def _named(present: Iterable[Any], columns: Sequence[str]) -> list[Any]:
    spellings = {plain_name(str(name)): name for name in present}
    if not all(plain_name(name) in spellings for name in columns):
        raise InputError(
            f"expected the column {' and '.join(columns)}, or the texts alone; got the columns "
            f"{', '.join(map(str, spellings.values())):.200}"
        )
    return [spellings[plain_name(name)] for name in columns]


def _rows(values: Any) -> Iterable[Any]:
    """A table or a dict iterates over its columns' names, which must not pass for texts."""
    if hasattr(values, "itertuples"):  # pandas.
        return values.itertuples(index=False, name=None)
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise InputError(f"got a {type(values).__name__}; give a list, with an item for each row")
    return values


def _is_a_row(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray)
