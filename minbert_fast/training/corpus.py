"""A run's data: every file that it names, read and then tokenised as its heads need."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.course.tasks import BUILT_IN, Task, course_file
from minbert_fast.data.cache import cached_tokenise
from minbert_fast.data.columns import Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples, read_examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.rows import Tally
from minbert_fast.data.sources.delimited import Delimited
from minbert_fast.data.text import read_lines
from minbert_fast.data.tokenising import unknown_token_notes
from minbert_fast.data.tokens import Sequences, column_groups, cut_examples
from minbert_fast.errors import InputError
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.settings.schema import Settings
from minbert_fast.settings.task import TaskSettings
from minbert_fast.training.storage import fingerprints

SAMPLE = Path(__file__).parents[1] / "course" / "sample"
_CLASSES_SHOWN = 100


@dataclass
class Corpus:
    tasks: dict[str, Task] = field(default_factory=dict)
    train: dict[str, Examples] = field(default_factory=dict)
    dev: dict[str, Examples] = field(default_factory=dict)
    text_files: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _delimited: set[str] = field(default_factory=set)  # The tasks with such a training file.

    @classmethod
    def read(cls, settings: Settings) -> "Corpus":
        corpus, active = cls(), settings.active_tasks
        folder = SAMPLE if settings.data is None else Path(settings.data).expanduser()
        if not folder.is_dir():
            raise InputError(
                f"{folder}: no such folder; --data takes the folder of the tasks' files, and "
                "--train takes one file"
            )
        if settings.data is None and not any(task.train for task in active.values()):
            corpus.notes.append(
                "No --data, so this trains on the bundled sample. It is tiny, model-written and "
                "model-labelled: its scores mean nothing."
            )
        for name, chosen in active.items():
            corpus._add(name, chosen, *_files(name, chosen, folder))
        if problem := settings.problem(corpus.tasks):
            raise InputError(f"minbert: {problem}")
        for stage in settings.stages:
            for name in stage.text_files:
                corpus.text_files[name] = read_lines(Path(name).expanduser())
        return corpus

    def _add(self, name: str, chosen: TaskSettings, path: Path, dev_path: Path | None) -> None:
        known = BUILT_IN.get(name)
        wanted = (known.wanted if known else Wanted()).given(chosen.text_columns, chosen.label)
        columns = find_columns(path, wanted, chosen.reading)
        if isinstance(columns.table, Delimited):
            self._delimited.add(name)
        labels = known.labels if known else chosen.stated_labels(columns.label)
        train, labels = read_examples(CompleteRows(columns), labels, chosen.kind)
        self.tasks[name] = known or Task(name, columns.texts, labels)
        self.notes += train.notes
        if dev_path is None:
            train, dev = train.split(chosen.dev_fraction, chosen.split_seed)
            self.notes.append(
                f"{name} has no dev file, so {len(dev):,} rows of {path} are set aside as one"
            )
        else:
            wanted = columns.found.given(chosen.text_columns, chosen.label)
            dev_columns = find_columns(dev_path, wanted, chosen.reading)
            dev, _ = read_examples(CompleteRows(dev_columns), labels)
            self.notes += dev.notes
        self.train[name] = train = train.first(chosen.max_train_examples)
        self.dev[name] = dev = dev.first(chosen.max_dev_examples)
        if chosen.train:
            kind = f"{labels.classes} classes" if labels.are_classes else "a score"
            self.notes.append(
                f"{name}: {len(train):,} train and {len(dev):,} dev examples; text: "
                f"{', '.join(columns.texts)}; label: {columns.label}, as {kind}"
            )
        if labels.are_classes:
            self.notes += _class_notes(name, train, labels)
        if dev_path is not None:  # A split shares no text.
            action = f"{dev.path}: dev scores may be too high, by"
            self.notes += dev.lines_also_in(train).notes(action, "also in train")

    def fingerprints(self) -> dict[str, str]:
        """Of the training data as read, so moving or re-saving a file changes nothing."""
        tasks = {
            name: fingerprints.of_examples(each, same_line_breaks=name in self._delimited)
            for name, each in self.train.items()
        }
        return tasks | {name: fingerprints.of(lines) for name, lines in self.text_files.items()}

    def dev_fingerprint(self, rows: dict[str, np.ndarray]) -> str:
        return fingerprints.of(
            [
                [self._dev_texts(name, row), each.labels[row].item()]
                for name, each in self.dev.items()
                for row in rows[name]
            ]
        )

    def _dev_texts(self, task: str, row: int) -> list[str]:
        texts = [str(column[row]) for column in self.dev[task].texts]
        return fingerprints.with_newlines(texts) if task in self._delimited else texts


def _class_notes(task: str, train: Examples, labels: Labels) -> list[str]:
    counts = train.class_counts(labels)
    shown = [f"{name}: {count:,}" for name, count in list(counts.items())[:_CLASSES_SHOWN]]
    if len(counts) > _CLASSES_SHOWN:
        shown.append(f"and {len(counts) - _CLASSES_SHOWN:,} more")
    return [f"{task}'s classes, with their train examples: {', '.join(shown)}"]


def _files(name: str, chosen: TaskSettings, folder: Path) -> tuple[Path, Path | None]:
    dev = Path(chosen.dev).expanduser() if chosen.dev else None
    if chosen.train:
        return Path(chosen.train).expanduser(), dev
    usual_dev = folder / course_file(name, "dev")
    return folder / course_file(name, "train"), dev or (usual_dev if usual_dev.exists() else None)


@dataclass
class Tokeniser:
    tokenizer: Any
    max_length: int
    notes: list[str]

    def passages(self, texts: list[Text]) -> Sequences:
        sequences = self._tokenise([texts])
        if count := sequences.cut.sum():
            self._say(f"mlm: cut {count} of {len(texts)} passages to {self.max_length} tokens")
        return sequences

    def inputs(self, examples: Examples, separate: bool) -> list[Sequences]:
        """A sequence for each text of an example, or one for them all."""
        inputs = [self._tokenise(columns) for columns in column_groups(examples.texts, separate)]
        cut = Tally.of(examples.lines[cut_examples(inputs)])
        for note in cut.notes(f"{examples.path}: cut", f"to {self.max_length} tokens"):
            self._say(note)
        for note in unknown_token_notes(self.tokenizer, inputs):
            self._say(f"{examples.path}: {note}")
        return inputs

    def _tokenise(self, columns: list[list[Text]]) -> Sequences:
        return cached_tokenise(self.tokenizer, columns, self.max_length, self._say)

    def _say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def text_ids(examples: Examples) -> np.ndarray:
    """[examples, texts]: numbers that are equal where the texts are."""
    numbers: dict[Text, int] = {}
    columns = [[numbers.setdefault(text, len(numbers)) for text in each] for each in examples.texts]
    return np.array(columns).T
