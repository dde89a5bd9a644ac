"""`evaluate`, `predict`, `embed` and `export`, on files. Notes and progress go to stderr."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.course.submission import Submission
from minbert_fast.data.columns import Columns, Reading, Wanted
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.plain_or_table import find_texts
from minbert_fast.data.rows import Row, Rows
from minbert_fast.data.sources.plain_text import PlainText
from minbert_fast.errors import InputError, counted
from minbert_fast.inference import output
from minbert_fast.inference.kept_rows import KeptRows, Named, NamedRows
from minbert_fast.inference.runner import Numbered, Runner
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.retrieval import files
from minbert_fast.kinds.retrieval.kind import Retrieval


def evaluate(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: list[str] | None,
    precision: str,
    reading: Reading,
    trusts_code: bool = False,
    compares: bool = False,
) -> dict[str, Any]:
    if compares and precision in ("auto", "fp32"):
        raise InputError("--compare sets another precision beside fp32; add --precision int8")

    def scored(precision: str) -> tuple[dict[str, Any], float, Runner, Task, list[str]]:
        runner = _load(model, precision, trusts_code)
        known = _task_for(runner, task, path, texts, reading)
        rows = CompleteRows(known.kind.columns(path, known.wanted.given(texts, label), reading))
        started = time.perf_counter()
        result, notes = runner.evaluate_rows(known.name, rows)
        return (
            result | {"skipped": rows.skipped},
            time.perf_counter() - started,
            runner,
            known,
            notes,
        )

    exact, exact_seconds = scored("fp32")[:2] if compares else ({}, 0.0)
    result, seconds, runner, known, notes = scored(precision)
    name, rescaled = known.metric.name, known.metric.from_0_to_1
    constant = result.get(f"constant_{name}")
    if constant is not None and rescaled(result[name]) <= rescaled(constant):
        notes = [*notes, f"the model's {name} is no better than a constant answer's"]
    if compares:
        change, speed = result[name] - exact[name], exact_seconds / seconds
        result |= {"fp32": exact, "change": change, "times_faster": speed}
        notes = [
            *notes,
            f"{precision} changes {name} by {change:+.4f}, at {speed:.1f} times the speed",
        ]
    _report(runner, path, notes)
    return result


def predict(
    model: Path,
    path: Path,
    task: str | None,
    texts: list[str] | None,
    precision: str,
    submission: bool,
    reading: Reading,
    trusts_code: bool = False,
    corpus: Path | None = None,
    top: int = 10,
) -> None:
    runner = _load(model, precision, trusts_code)
    known = _task_for(runner, task, path, texts, reading)
    task, kind = known.name, known.kind
    if isinstance(kind, Retrieval):
        return _search(runner, task, path, texts, reading, corpus, top)
    if corpus is not None:
        raise InputError(f"--corpus is for retrieval, and {task} is of the kind {kind.name}")
    rows = NamedRows(_text_columns(known, path, texts, reading), ("id",))
    classes, table = runner.spec(task).probability_names, None
    if submission or kind.fields:
        fields = kind.fields or ()
        table = (
            Submission(sys.stdout, task)
            if submission
            else output.PredictionTable(sys.stdout, fields, classes)
        )
    for chunk, answers in runner.answers(task, rows.named_chunks(), _sound):
        results = zip(*answers, strict=True)
        for line, name, cells in chunk:
            answer, probabilities = next(results) if cells else (None, ())
            record = kind.record(answer, kind.unlabelled(cells)) if cells else {}
            if table is None:
                print(json.dumps({"id": name, **record}, ensure_ascii=False))
            else:
                name, *values = rows.as_text(line, [name, *record.values()])
                table.write(name, [*values, *probabilities] if cells else None)
    return _report(runner, path, rows.notes)


def _search(
    runner: Runner,
    task: str,
    path: Path,
    texts: list[str] | None,
    reading: Reading,
    corpus: Path | None,
    top: int,
) -> None:
    if corpus is None and not path.with_name(files.CORPUS).is_file():
        raise InputError(f"{task} searches documents; name their file with --corpus")
    usual = tuple((name,) for name in (*files.QUERIES, "text"))
    wanted = Wanted(runner.task(task).text_columns[:1], usual_texts=usual).given(texts, None)
    rows = NamedRows(find_texts(path, wanted, reading), files.IDS)
    queries = list(chain.from_iterable(rows.named_chunks()))
    documents, notes = files.read_documents(
        corpus or path.with_name(files.CORPUS), Reading(encoding=reading.encoding)
    )
    found = iter(runner.search(task, _sound(queries), documents, top))
    table = output.PredictionTable(sys.stdout, ("rank", "document", "score"))
    for line, name, cells in queries:
        if not cells:
            table.write(rows.as_text(line, [name])[0], None)
        for rank, hit in enumerate(next(found) if cells else (), 1):
            query, *values = rows.as_text(line, [name, rank, hit["document"], hit["score"]])
            table.write(query, values)
    _report(runner, path, rows.notes + notes)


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
    runner = _load(model, precision, trusts_code, needs_head=False)
    embedder = runner.embedder(pooling := runner.pooling(task), prompt_name)
    known = [spec.task.text_columns for spec in runner.model.specs.values()]
    usual = next((names for names in known if len(names) == 1), ("sentence",))
    wanted = Wanted(usual, needs_label=False).given([text] if text else None, None)
    columns = find_texts(path, wanted, reading)
    rows = KeptRows(source := Rows(columns, columns.texts), path)

    def blocks() -> Iterator[np.ndarray]:
        for chunk, block in runner.vectors(embedder, rows.chunks(1), _filled):
            block[[values is None for _, values in chunk]] = np.nan
            yield block

    count = output.write_vectors(target, blocks(), embedder.width)
    notes = source.notes("wrote NaN for") + rows.notes
    _report(runner, path, notes, embedder.max_length)
    column = None if isinstance(columns.table, PlainText) else columns.texts[0]
    return {"rows": count, "width": embedder.width, "column": column, "pooling": pooling}


def export(
    model: Path, task: str | None, folder: Path, trusts_code: bool = False, form: str = "stock"
) -> str:
    from minbert_fast.inference.export import export_task

    runner = _load(model, "fp32", trusts_code, "cpu")
    return export_task(runner.saved, runner.spec(runner.choose(task)), folder, form)


def _load(
    model: Path,
    precision: str,
    trusts_code: bool,
    device: str | None = None,
    needs_head: bool = True,
) -> Runner:
    runner = Runner(model, device, precision, trusts_code, needs_head)
    if transformers := sys.modules.get("transformers"):  # Most models load without it.
        transformers.logging.set_verbosity_error()
    return runner


def _task_for(
    runner: Runner, task: str | None, path: Path, texts: list[str] | None, reading: Reading
) -> Task:
    """A stock classifier reads a pair if the file has one."""

    def texts_found(candidate: Task) -> int:
        try:
            return len(_text_columns(candidate, path, texts, reading).texts)
        except InputError:
            return int(len(texts or ()) == len(candidate.text_columns))

    return runner.task(runner.choose(task, texts_found))


def _text_columns(task: Task, path: Path, texts: list[str] | None, reading: Reading) -> Columns:
    wanted = replace(task.wanted.given(texts, None), needs_label=False, more_labels=())
    return task.kind.columns(path, wanted, reading)


def _sound(chunk: list[Named]) -> list[Numbered]:
    return [(line, cells) for line, _, cells in chunk if cells]


def _filled(chunk: list[Row]) -> list[Numbered]:
    return [(line, values or [""]) for line, values in chunk]


def _report(runner: Runner, path: Path, notes: list[str], limit: int | None = None) -> None:
    limit = limit or runner.saved.max_length
    for note in notes + runner.cut.notes(f"{path}: cut", f"to {limit} tokens"):
        print(f"note: {note}", file=sys.stderr)
    if runner.cut_documents:
        print(
            f"note: cut {counted(runner.cut_documents, 'document')} to {limit} tokens",
            file=sys.stderr,
        )
