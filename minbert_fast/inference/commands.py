"""`evaluate`, `predict`, `embed` and `export`, on files. Notes and progress go to stderr."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from minbert_fast.course.submission import Submission
from minbert_fast.data.columns import Columns, NoHeader, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.rows import Row, Rows, Tally
from minbert_fast.data.sources import text_file
from minbert_fast.data.sources.delimited import Delimited
from minbert_fast.data.text import filled
from minbert_fast.errors import InputError
from minbert_fast.inference import output
from minbert_fast.inference.export import export_task
from minbert_fast.inference.runner import Runner, chunks
from minbert_fast.progress import counting


def evaluate(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: str | None,
    precision: str,
    reading: Reading,
    trusts_code: bool = False,
) -> dict[str, Any]:
    runner = _load(model, precision, trusts_code)
    known = runner.task(runner.choose(task))
    rows = CompleteRows(find_columns(path, known.wanted.given(texts, label), reading))
    examples = (((line, each), target) for line, each, target in rows.with_targets(known.kind))
    result = runner.evaluate(known.name, counting(examples))
    notes, name, rescaled = rows.notes, known.metric.name, known.metric.from_0_to_1
    constant = result.get(f"constant_{name}")
    if constant is not None and rescaled(result[name]) <= rescaled(constant):
        notes = [*notes, f"the model's {name} is no better than a constant answer's"]
    _report(runner, path, notes)
    return result | {"skipped": rows.skipped}


def predict(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    precision: str,
    submission: bool,
    reading: Reading,
    trusts_code: bool = False,
) -> None:
    runner = _load(model, precision, trusts_code)
    known = runner.task(task := runner.choose(task))
    wanted = replace(known.wanted.given(texts, None), needs_label=False)
    columns = find_columns(path, wanted, reading)
    count, has_ids = len(columns.texts), columns.place("id") is not None
    source = Rows(columns, [*columns.texts, "id"] if has_ids else columns.texts)
    rows = _KeptRows(path, iter(source))
    classes = runner.model.specs[task].probability_names
    table = (
        Submission(sys.stdout, task) if submission else output.PredictionTable(sys.stdout, classes)
    )
    formulas, number, last_id = Tally(), 0, "0"
    for chunk in rows.chunks(count, shows_count=not sys.stdout.isatty()):
        answers = runner.answers(task, [(line, each[:count]) for line, each in chunk if each])
        results = zip(*answers, strict=True)
        for line, values in chunk:
            prediction, probabilities = next(results) if values else (None, ())
            if has_ids and values:
                name, last_id = values[-1], values[-1] or last_id
            else:
                # Among ids that are numbers, a damaged row's number would pass for one.
                name = "" if has_ids and last_id.isdecimal() else str(number)
            given = [name, known.kind.cell(prediction) if values else None]
            name, prediction = cells = [output.as_text(cell) for cell in given]
            if cells != given:
                formulas.add(line)
            table.write(name, [prediction, *probabilities] if values else None)
            number += 1
    quoted = formulas.notes(f"{path}: put a ' in", "where a cell would read as a formula")
    _report(runner, path, source.notes("gave no prediction for") + rows.notes + quoted)


def embed(
    model: Path,
    path: Path,
    target: Path,
    text: str | None,
    task: str | None,
    precision: str,
    reading: Reading,
    prompt_name: str | None = None,
    trusts_code: bool = False,
) -> dict[str, Any]:
    if target.exists() and (target.suffix != ".npy" or target.is_dir()):
        raise InputError(f"{target} exists and is not a .npy file; choose another --output")
    runner = _load(model, precision, trusts_code)
    embedder = runner.embedder(pooling := runner.pooling(task), prompt_name)
    known = [spec.task.text_columns for spec in runner.model.specs.values()]
    usual = next((names for names in known if len(names) == 1), ("sentence",))
    wanted = Wanted(usual, needs_label=False).given([text] if text else None, None)
    columns = _columns_or_lines(path, wanted, reading)
    source = Rows(columns, columns.texts) if columns else None
    lines = filled(text_file(path, reading.encoding).lines())
    rows = _KeptRows(path, iter(source) if source else (Row(n, [line]) for n, line in lines))

    def blocks() -> Iterator[np.ndarray]:
        for chunk in rows.chunks(1):
            block = embedder.vectors([(line, values or [""]) for line, values in chunk])
            block[[values is None for _, values in chunk]] = np.nan
            yield block

    count = output.write_vectors(target, blocks(), embedder.width)
    notes = (source.notes("wrote NaN for") if source else []) + rows.notes
    _report(runner, path, notes, embedder.max_length)
    column = columns.texts[0] if columns else None
    return {"rows": count, "width": embedder.width, "column": column, "pooling": pooling}


def export(model: Path, task: str | None, folder: Path, trusts_code: bool = False) -> str:
    runner = _load(model, "fp32", trusts_code, "cpu")
    return export_task(runner.saved, runner.choose(task), folder)


class _KeptRows:
    """Every row of a file, sound or not."""

    def __init__(self, path: Path, rows: Iterator[Row]) -> None:
        # Reading one finds a fault in the file before anything is written.
        if (first := next(rows, None)) is None:
            raise InputError(f"{path}: no text in it")
        self._path, self._rows, self._empty = path, chain([first], rows), Tally()

    def chunks(self, texts: int, shows_count: bool = True) -> Iterator[list[Row]]:
        for chunk in chunks(counting(self._rows, shows_count)):
            for line, values in chunk:
                if values and not all(values[:texts]):
                    self._empty.add(line)
            yield chunk

    @property
    def notes(self) -> list[str]:
        return self._empty.notes(f"{self._path}: kept", "with an empty text")


def _columns_or_lines(path: Path, wanted: Wanted, reading: Reading) -> Columns | None:
    """None for plain text, in which a line further down that says "text" is no header."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    may_be_plain = suffix in (".txt", "") and wanted.are_texts_defaults
    if may_be_plain and reading.no_header:
        return None
    try:
        columns = find_columns(path, wanted, reading)
    except NoHeader as error:
        if may_be_plain:
            return None
        raise InputError(f"{error}; or end the name in .txt if each line is a text") from None
    if not (may_be_plain and isinstance(columns.table, Delimited)):
        return columns
    first_line, _ = next(filled(text_file(path, reading.encoding).lines()))
    return columns if columns.table.header_line == first_line else None


def _load(model: Path, precision: str, trusts_code: bool, device: str | None = None) -> Runner:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return Runner(model, device, precision, trusts_code)


def _report(runner: Runner, path: Path, notes: list[str], limit: int | None = None) -> None:
    limit = limit or runner.saved.max_length
    for note in notes + runner.cut.notes(f"{path}: cut", f"to {limit} tokens"):
        print(f"note: {note}", file=sys.stderr)
