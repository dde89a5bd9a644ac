"""`evaluate`, `predict`, `embed` and `export`, on files. Notes and progress go to stderr."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tqdm import tqdm

from minbert_fast.data.examples import LabelledRows
from minbert_fast.data.rows import RAGGED, Row, Tally, read_rows
from minbert_fast.data.table import opening_lines, text_lines
from minbert_fast.errors import InputError
from minbert_fast.inference import output
from minbert_fast.inference.export import export_task
from minbert_fast.inference.runner import Item, Runner, chunks
from minbert_fast.tasks.builtin import TASKS

_TEXT_COLUMNS = ("sentence", "text")


def evaluate(model: Path, path: Path, task: str | None, precision: str) -> dict[str, Any]:
    runner = _load(model, precision)
    task = runner.choose(task)
    rows = LabelledRows(path, TASKS[task].text_columns, TASKS[task].labels)
    result = runner.evaluate(task, _with_progress(rows))
    _report(runner, rows.notes)
    return result | {"skipped": rows.skipped}


def predict(model: Path, path: Path, task: str | None, precision: str, submission: bool) -> None:
    runner = _load(model, precision)
    task = runner.choose(task)
    rows = _KeptRows(path, read_rows(path, TASKS[task].text_columns, optional=["id"]))
    classes = runner.probabilities(task, runner.outputs(task, [])).shape[1]
    table = (
        output.Submission(sys.stdout, task)
        if submission
        else output.PredictionTable(sys.stdout, classes)
    )
    formulas, number = Tally(), 0
    for chunk in rows.chunks(len(TASKS[task].text_columns)):
        outputs = runner.outputs(task, [values[:-1] for _, values in chunk if values])
        results = zip(
            runner.predictions(task, outputs), runner.probabilities(task, outputs), strict=True
        )
        for line, values in chunk:
            name = values[-1] if values else None
            if name and output.is_formula(name):
                formulas.add(line)
                name = f"'{name}"
            prediction, probabilities = next(results) if values else (None, ())
            table.write(name or str(number), [prediction, *probabilities] if values else None)
            number += 1
    quoted = formulas.notes(f"{path}: put a ' before the id of", "that would read as a formula")
    _report(runner, rows.notes("gave no prediction for") + quoted)


def embed(
    model: Path, path: Path, target: Path, column: str | None, task: str | None, precision: str
) -> dict[str, Any]:
    if target.exists() and (target.suffix != ".npy" or target.is_dir()):
        raise InputError(f"{target} exists and is not a .npy file; choose another --output")
    column = column.strip().lower() if column else _default_column(path)
    rows = _KeptRows(path, read_rows(path, [column]) if column else _lines_as_rows(path))
    runner = _load(model, precision)
    pooling = runner.pooling(task)

    def blocks() -> Iterator[np.ndarray]:
        for chunk in rows.chunks(1):
            block = runner.vectors(pooling, [values[0] if values else "" for _, values in chunk])
            block[[values is None for _, values in chunk]] = np.nan
            yield block

    count = output.write_vectors(target, blocks(), runner.width)
    _report(runner, rows.notes("wrote NaN for"))
    return {"rows": count, "width": runner.width, "column": column, "pooling": pooling}


def export(model: Path, task: str | None, folder: Path) -> str:
    runner = _load(model, "fp32", "cpu")
    return export_task(runner.saved, runner.choose(task), folder)


class _KeptRows:
    """Every row of a file, sound or not, with notes on those that are not."""

    def __init__(self, path: Path, rows: Iterator[Row]) -> None:
        # Reading one finds a fault in the file before anything is written.
        if (first := next(rows, None)) is None:
            raise InputError(f"{path}: no text in it")
        self._path, self._rows = path, chain([first], rows)
        self._ragged, self._empty = Tally(), Tally()

    def chunks(self, texts: int) -> Iterator[list[Row]]:
        for chunk in chunks(_with_progress(self._rows)):
            for line, values in chunk:
                if values is None or not all(values[:texts]):
                    (self._ragged if values is None else self._empty).add(line)
            yield chunk

    def notes(self, for_ragged: str) -> list[str]:
        notes = self._ragged.notes(f"{self._path}: {for_ragged}", RAGGED)
        return notes + self._empty.notes(f"{self._path}: kept", "with an empty text")


def _default_column(path: Path) -> str | None:
    """None for plain text."""
    is_text = path.suffix.lower() in (".txt", "")
    lines = opening_lines(path)[: 1 if is_text else None]
    cells = {cell.strip(' "') for line in lines for cell in re.split("[\t,;]", line)}
    column = next((name for name in _TEXT_COLUMNS if name in cells), None)
    if column is None and not is_text:
        raise InputError(
            f"{path}: no column is named {' or '.join(_TEXT_COLUMNS)}; choose one with --column, "
            "or end the name in .txt if each line is a text"
        )
    return column


def _lines_as_rows(path: Path) -> Iterator[Row]:
    lines = enumerate(map(str.strip, text_lines(path)), 1)
    return (Row(number, [text]) for number, text in lines if text)


def _load(model: Path, precision: str, device: str | None = None) -> Runner:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return Runner(model, device, precision)


def _with_progress(rows: Iterable[Item]) -> Iterable[Item]:
    return tqdm(rows, unit=" rows", disable=None, leave=False)  # Only on a terminal.


def _report(runner: Runner, notes: list[str]) -> None:
    for note in (*notes, *runner.take_notes()):
        print(f"note: {note}", file=sys.stderr)
