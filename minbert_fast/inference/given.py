"""The examples and labels that a program gives to a `Predictor`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.data.columns import Columns, Reading
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.rows import cell_text, whole_characters
from minbert_fast.data.sources.memory import InMemory, Source
from minbert_fast.data.sources.table import plain_name
from minbert_fast.errors import InputError
from minbert_fast.inference.runner import Numbered
from minbert_fast.kinds.kind import Kind, Task


def checked(examples: Any, columns: Sequence[str], kind: Kind | None = None) -> Iterator[Numbered]:
    """Stripped, as the texts of a file are in training, unless offsets point into them. `columns`
    are the task's."""
    takes_words, strips = bool(kind and kind.takes_words), kind is None or kind.cuts_texts
    wanted = "a pair of strings" if len(columns) == 2 else "a string"
    if isinstance(examples, str):
        raise InputError(f"expected a list, with {wanted} for each example; got one string")
    if hasattr(examples, "itertuples") and len(examples.columns) > len(columns):
        examples = examples[_named(examples.columns, columns)]
    for index, example in enumerate(rows_of(examples)):
        if isinstance(example, Mapping):
            example = tuple(example[name] for name in _named(example, columns))
        texts = list(example) if is_a_row(example) else [example]
        if takes_words:  # A table's row is a tuple.
            text = example[0] if isinstance(example, tuple) and len(example) == 1 else example
            texts = [cell_text(list(text)) if is_a_row(text) else text]
        if len(texts) != len(columns) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"example {index} is {example!r:.60}; expected {wanted}")
        yield index, [whole_characters(text.strip() if strips else text) for text in texts]


def _named(present: Iterable[Any], columns: Sequence[str]) -> list[Any]:
    spellings = {plain_name(str(name)): name for name in present}
    if not all(plain_name(name) in spellings for name in columns):
        raise InputError(
            f"expected the column {' and '.join(columns)}, or the texts alone; got the columns "
            f"{', '.join(map(str, spellings.values())):.200}"
        )
    return [spellings[plain_name(name)] for name in columns]


def rows_of(values: Any) -> Iterable[Any]:
    """A table or a dict iterates over its columns' names, which must not pass for texts."""
    if hasattr(values, "itertuples"):  # pandas.
        return values.itertuples(index=False, name=None)
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise InputError(f"got a {type(values).__name__}; give a list, with an item for each row")
    return values


def is_a_row(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray)


def labelled(task: Task, examples: Sequence[Numbered], labels: Any) -> CompleteRows:
    """As a file would hold them."""
    names = ("first", "second")[: len(task.text_columns)]
    columns: dict[str, list[Any]] = {
        name: [x[i] for _, x in examples] for i, name in enumerate(names)
    }
    needs_labels = bool(task.wanted.label)
    if needs_labels:
        given = rows_of(() if labels is None else labels)
        columns["label"] = [x[0] if isinstance(x, tuple) and len(x) == 1 else x for x in given]
        if len(columns["label"]) != len(examples):
            raise InputError(f"got {len(examples)} examples and {len(columns['label'])} labels")
    elif labels is not None:
        raise InputError(f"the examples of {task.kind.name} take no labels")
    table, label = InMemory("examples", columns), "label" if needs_labels else ""
    return CompleteRows(Columns(table, Reading(), table, names, label, keeps_spaces=True))


def as_table(corpus: Any) -> Source:
    if isinstance(corpus, str | PathLike):
        return Path(corpus).expanduser()
    is_table = (
        isinstance(corpus, Mapping) or hasattr(corpus, "columns") or hasattr(corpus, "features")
    )
    if not is_table:
        corpus = [{"text": each} if isinstance(each, str) else each for each in corpus]
    return InMemory("corpus", corpus)
