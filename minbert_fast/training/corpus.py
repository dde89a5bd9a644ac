"""A run's data: every table and file that it names, read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from minbert_fast import kinds
from minbert_fast.course.tasks import BUILT_IN, SAMPLE, course_file
from minbert_fast.data.columns import Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.sources.delimited import Delimited
from minbert_fast.data.sources.memory import InMemory, Source, unit_of
from minbert_fast.data.text import read_lines
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.kind import Kind, Task
from minbert_fast.settings.schema import Settings
from minbert_fast.settings.task import TaskSettings
from minbert_fast.training.storage import fingerprints

# From a task as its training file shows it, to the kind that its head is to have.
Widening = Callable[[Task, TaskSettings], Kind]


@dataclass
class Corpus:
    tasks: dict[str, Task] = field(default_factory=dict)
    train: dict[str, Examples] = field(default_factory=dict)
    dev: dict[str, Examples] = field(default_factory=dict)
    text_files: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    set_aside: set[str] = field(default_factory=set)  # The tasks whose dev is of their train file.
    _delimited: set[str] = field(default_factory=set)  # The tasks with such a training file.

    @classmethod
    def read(
        cls,
        settings: Settings,
        tables: Mapping[str, InMemory] | None = None,
        widen: Widening = lambda task, chosen: task.kind,
    ) -> "Corpus":
        """`tables` stand in for the files of those names."""
        corpus, active = cls(), settings.active_tasks
        folder = SAMPLE if settings.data is None else Path(settings.data).expanduser()
        if not folder.is_dir():
            raise InputError(
                f"{folder}: no such folder; {option('data')} takes the folder of the tasks' "
                f"files, and {option('train')} takes one file"
            )
        if settings.data is None and not any(task.train for task in active.values()):
            corpus.notes.append(
                f"No {option('data')}, so this trains on the bundled sample. It is tiny, "
                "model-written and model-labelled: its scores mean nothing."
            )
        for name, chosen in active.items():
            paths = _sources(name, chosen, folder, tables or {})
            corpus._add(name, chosen, *paths, widen, stratifies=settings.recipe == "auto")
        if problem := settings.problem(corpus.tasks):
            raise InputError(f"minbert: {problem}")
        for stage in settings.stages:
            for name in stage.text_files:
                corpus.text_files[name] = read_lines(Path(name).expanduser())
        return corpus

    def _add(
        self,
        name: str,
        chosen: TaskSettings,
        path: Source,
        dev_path: Source | None,
        widen: Widening,
        stratifies: bool,
    ) -> None:
        known = BUILT_IN.get(name)
        wanted = (known.wanted if known else Wanted()).given(chosen.text_columns, chosen.label)
        if known:
            rows = CompleteRows(known.kind.columns(path, wanted, chosen.reading))
            train, kind = known.kind.read(rows), known.kind
        else:
            rows, train, kind = kinds.learn(
                path, wanted, chosen.reading, chosen.kind, chosen.stated
            )
        columns = rows.columns
        if isinstance(columns.table, Delimited):
            self._delimited.add(name)
        if isinstance(path, InMemory) and not known:
            place = columns.place(columns.label) if columns.label else None
            kind = kind.with_label_type(None if place is None else path.type_of(place))
        wanted = columns.found.given(chosen.text_columns, chosen.label)
        dev_columns = None if dev_path is None else kind.columns(dev_path, wanted, chosen.reading)
        task = known or Task(name, columns.texts, kind)
        if (widened := widen(task, chosen)) != kind:
            train.labels, kind = widened.encode(kind.decode(train.labels).tolist()), widened
        self.tasks[name] = replace(task, kind=kind)
        self.notes += train.notes
        if dev_columns is None:
            strata = kind.strata(train.labels) if stratifies else None
            keys = kind.split_keys(train)
            train, dev = train.split(chosen.dev_fraction, chosen.split_seed, strata, keys)
            self.set_aside.add(name)
            self.notes.append(
                f"{name} has no dev file, so {len(kind.as_in_file(dev)):,} rows of {path} are set "
                "aside as one"
            )
        else:
            dev = kind.read(CompleteRows(dev_columns))
            self.notes += dev.notes
        self.train[name] = train = train.first(chosen.max_train_examples)
        self.dev[name] = dev = dev.first(chosen.max_dev_examples)
        if chosen.train:
            label = f"label: {', '.join(columns.labels)}, " if columns.label else ""
            self.notes.append(
                f"{name}: {len(train):,} train and {len(dev):,} dev examples; text: "
                f"{', '.join(columns.texts)}; {label}as {kind.summary}"
            )
        self.notes += kind.notes(name, train.labels)
        if dev_path is not None:  # A split shares no text.
            action = f"{dev.path}: dev scores may be too high, by"
            shared = kind.as_in_file(dev).lines_also_in(kind.as_in_file(train))
            self.notes += shared.notes(action, "also in train", unit_of(dev_path))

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
                [self._dev_texts(name, row), each.labels[[row]].tolist()[0]]
                for name, each in self.dev.items()
                for row in rows[name]
            ]
        )

    def _dev_texts(self, task: str, row: int) -> list[str]:
        texts = [str(column[row]) for column in self.dev[task].texts]
        return fingerprints.with_newlines(texts) if task in self._delimited else texts


def _sources(
    name: str, chosen: TaskSettings, folder: Path, tables: Mapping[str, InMemory]
) -> tuple[Source, Source | None]:
    def source(given: str) -> Source:
        return tables.get(given) or Path(given).expanduser()

    dev = source(chosen.dev) if chosen.dev else None
    if chosen.train:
        return source(chosen.train), dev
    usual_dev = folder / course_file(name, "dev")
    return folder / course_file(name, "train"), dev or (usual_dev if usual_dev.exists() else None)


def text_ids(examples: Examples) -> np.ndarray:
    """[examples, texts]: numbers that are equal where the texts are."""
    numbers: dict[Text, int] = {}
    columns = [[numbers.setdefault(text, len(numbers)) for text in each] for each in examples.texts]
    return np.array(columns).T
