"""A run's data: every file that it names, read and then tokenised as its heads need."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.data.examples import Examples, read_examples
from minbert_fast.data.table import read_lines
from minbert_fast.data.tokens import Sequences, tokenise
from minbert_fast.errors import InputError
from minbert_fast.tasks.builtin import TASKS
from minbert_fast.training.settings import Settings

SAMPLE = Path(__file__).parents[1] / "data" / "sample"


@dataclass
class Corpus:
    train: dict[str, Examples]
    dev: dict[str, Examples]
    text_files: dict[str, list[str]]
    notes: list[str]

    @classmethod
    def read(cls, settings: Settings) -> "Corpus":
        corpus = cls({}, {}, {}, [])
        folder = SAMPLE if settings.data is None else Path(settings.data).expanduser()
        if not folder.is_dir():
            raise InputError(
                f"{folder}: no such folder; --data takes the folder of the tasks' files"
            )
        if settings.data is None:
            corpus.notes.append(
                "No --data, so this trains on the bundled sample. It is tiny, model-written and "
                "model-labelled: its scores mean nothing."
            )
        for name, chosen in settings.active_tasks.items():
            task = TASKS[name]
            for split, loaded, limit in (
                ("train", corpus.train, chosen.max_train_examples),
                ("dev", corpus.dev, chosen.max_dev_examples),
            ):
                path = folder / task.file_name(split)
                loaded[name] = read_examples(path, task.text_columns, task.labels).first(limit)
                corpus.notes += loaded[name].notes
        for stage in settings.stages:
            for name in stage.text_files:
                corpus.text_files[name] = read_lines(Path(name).expanduser())
        return corpus

    def fingerprints(self) -> dict[str, str]:
        """Of the training data as read, so moving or re-saving a file changes nothing."""
        contents = {name: [each.texts, each.labels.tolist()] for name, each in self.train.items()}
        return {
            name: hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
            for name, content in (contents | self.text_files).items()
        }


@dataclass
class Tokeniser:
    tokenizer: Any
    max_length: int
    notes: list[str]

    def __call__(self, what: str, *columns: list[str]) -> Sequences:
        sequences = tokenise(self.tokenizer, columns, self.max_length)
        note = f"{what}: cut {sequences.truncated} of {len(sequences)} to {self.max_length} tokens"
        if sequences.truncated and note not in self.notes:
            self.notes.append(note)
        return sequences

    def inputs(self, what: str, examples: Examples, separate: bool) -> list[Sequences]:
        """A sequence for each text of an example, or one for them all."""
        if not separate:
            return [self(what, *examples.texts)]
        return [self(f"{what}, text {i}", texts) for i, texts in enumerate(examples.texts, 1)]


def text_ids(examples: Examples) -> np.ndarray:
    """[examples, texts]: numbers that are equal where the texts are."""
    numbers: dict[str, int] = {}
    columns = [[numbers.setdefault(text, len(numbers)) for text in each] for each in examples.texts]
    return np.array(columns).T
