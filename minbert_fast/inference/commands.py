"""`evaluate`, `predict`, `embed` and `export`, on files. Notes and progress go to stderr."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tqdm import tqdm

from minbert_fast.data.columns import Columns, NoHeader, Wanted, find_columns
from minbert_fast.data.examples import CompleteRows
from minbert_fast.data.rows import Row, Tally, malformed, read_rows
from minbert_fast.data.text import filled_lines
from minbert_fast.errors import InputError
from minbert_fast.inference import output
from minbert_fast.inference.export import export_task
from minbert_fast.inference.runner import Item, Runner, chunks


def evaluate(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: str | None,
    precision: str,
) -> dict[str, Any]:
    runner = _load(model, precision)
    known = runner.task(runner.choose(task))
    rows = CompleteRows(find_columns(path, known.wanted.given(texts, label)))
    examples = (((n, each), rows.target(known.labels, n, label)) for n, each, label in rows)
    result = runner.evaluate(known.name, _with_progress(examples))
    _report(runner, path, rows.notes)
    return result | {"skipped": rows.skipped}


def predict(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    precision: str,
    submission: bool,
) -> None:
    runner = _load(model, precision)
    known = runner.task(task := runner.choose(task))
    columns = find_columns(path, replace(known.wanted.given(texts, None), needs_label=False))
    rows = _KeptRows(path, read_rows(columns, [*columns.texts, "id"]), malformed(columns))
    classes = known.labels.names[: runner.probabilities(task, runner.outputs(task, [])).shape[1]]
    table = (
        output.Submission(sys.stdout, task)
        if submission
        else output.PredictionTable(sys.stdout, classes)
    )
    formulas, number = Tally(), 0
    for chunk in rows.chunks(len(columns.texts)):
        outputs = runner.outputs(task, [(line, values[:-1]) for line, values in chunk if values])
        results = zip(
            runner.predictions(task, outputs), runner.probabilities(task, outputs), strict=True
        )
        for line, values in chunk:
            prediction, probabilities = next(results) if values else (None, ())
            given = [(values and values[-1]) or str(number), prediction]
            name, prediction = cells = [output.as_text(cell) for cell in given]
            if cells != given:
                formulas.add(line)
            table.write(name, [prediction, *probabilities] if values else None)
            number += 1
    quoted = formulas.notes(f"{path}: put a ' in", "where a cell would read as a formula")
    _report(runner, path, rows.notes("gave no prediction for") + quoted)


def embed(
    model: Path, path: Path, target: Path, text: str | None, task: str | None, precision: str
) -> dict[str, Any]:
    if target.exists() and (target.suffix != ".npy" or target.is_dir()):
        raise InputError(f"{target} exists and is not a .npy file; choose another --output")
    runner = _load(model, precision)
    pooling = runner.pooling(task)
    known = [spec.task.text_columns for spec in runner.model.specs.values()]
    usual = next((names for names in known if len(names) == 1), ("sentence",))
    wanted = Wanted(usual, needs_label=False).given([text] if text else None, None)
    if columns := _columns_or_lines(path, wanted):
        rows = _KeptRows(path, read_rows(columns, columns.texts), malformed(columns))
    else:
        rows = _KeptRows(path, (Row(n, [line.strip()]) for n, line in filled_lines(path)), "")

    def blocks() -> Iterator[np.ndarray]:
        for chunk in rows.chunks(1):
            block = runner.vectors(pooling, [(line, values or [""]) for line, values in chunk])
            block[[values is None for _, values in chunk]] = np.nan
            yield block

    count = output.write_vectors(target, blocks(), runner.width)
    _report(runner, path, rows.notes("wrote NaN for"))
    column = columns.texts[0] if columns else None
    return {"rows": count, "width": runner.width, "column": column, "pooling": pooling}


def export(model: Path, task: str | None, folder: Path) -> str:
    runner = _load(model, "fp32", "cpu")
    return export_task(runner.saved, runner.choose(task), folder)


class _KeptRows:
    """Every row of a file, sound or not, with notes on those that are not."""

    def __init__(self, path: Path, rows: Iterator[Row], fault: str) -> None:
        # Reading one finds a fault in the file before anything is written.
        if (first := next(rows, None)) is None:
            raise InputError(f"{path}: no text in it")
        self._path, self._rows, self._fault = path, chain([first], rows), fault
        self._ragged, self._empty = Tally(), Tally()

    def chunks(self, texts: int) -> Iterator[list[Row]]:
        for chunk in chunks(_with_progress(self._rows)):
            for line, values in chunk:
                if values is None or not all(values[:texts]):
                    (self._ragged if values is None else self._empty).add(line)
            yield chunk

    def notes(self, for_ragged: str) -> list[str]:
        notes = self._ragged.notes(f"{self._path}: {for_ragged}", self._fault)
        return notes + self._empty.notes(f"{self._path}: kept", "with an empty text")


def _columns_or_lines(path: Path, wanted: Wanted) -> Columns | None:
    """None for plain text, in which a line further down that says "text" is no header."""
    may_be_plain = path.suffix.lower() in (".txt", "") and wanted.are_texts_defaults
    try:
        columns = find_columns(path, wanted)
    except NoHeader as error:
        if may_be_plain:
            return None
        raise InputError(f"{error}; or end the name in .txt if each line is a text") from None
    is_lower = columns.table.header_line and columns.table.header_line > next(filled_lines(path))[0]
    return None if may_be_plain and is_lower else columns


def _load(model: Path, precision: str, device: str | None = None) -> Runner:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return Runner(model, device, precision)


def _with_progress(rows: Iterable[Item]) -> Iterable[Item]:
    return tqdm(rows, unit=" rows", disable=None, leave=False)  # Only on a terminal.


def _report(runner: Runner, path: Path, notes: list[str]) -> None:
    for note in notes + runner.cut.notes(f"{path}: cut", f"to {runner.saved.max_length} tokens"):
        print(f"note: {note}", file=sys.stderr)
