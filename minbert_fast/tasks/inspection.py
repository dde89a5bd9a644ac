"""`inspect`: how a file is read."""

from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast.data.columns import Columns, NoHeader, Wanted, find_columns
from minbert_fast.data.examples import CompleteRows, read_examples
from minbert_fast.data.labels import Labels
from minbert_fast.data.rows import Tally
from minbert_fast.errors import InputError
from minbert_fast.tasks.task import BUILT_IN

_CLASSES_SHOWN = 20


def inspect_file(
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: str | None,
    kind: str | None,
    model: str | None,
) -> dict[str, Any]:
    if task is not None and task not in BUILT_IN:
        raise InputError(f"--task takes {', '.join(BUILT_IN)}; for a task of yours, leave it out")
    if task and kind:
        raise InputError(f"{task} has labels of its own kind; leave out --task or --kind")
    wanted = (BUILT_IN[task].wanted if task else Wanted()).given(texts, label)
    rows = CompleteRows(columns := _with_any_label(path, wanted))
    if columns.label:
        examples, labels = read_examples(rows, BUILT_IN[task].labels if task else None, kind)
        by_column, lines = examples.texts, examples.lines
        described = _describe_labels(labels, examples.labels)
    else:
        numbers, by_row, _ = zip(*rows, strict=True)
        by_column, lines = [list(each) for each in zip(*by_row, strict=True)], np.array(numbers)
        described = {"kind": None}
    words = np.sum([[len(text.split()) for text in each] for each in by_column], axis=0)
    notes = rows.notes + ["no column has a usual label's name; --label names one"] * (
        not columns.label
    )
    found = {
        "format": columns.table.form,
        "text": list(columns.texts),
        "label": columns.label or None,
        "examples": len(lines),
        "skipped": rows.skipped,
        **described,
        "words": _spread(words),
    }
    if model:
        lengths, cut, limit = _token_lengths(model, by_column)
        found |= {"tokens": _spread(lengths), "truncated": int(cut.sum())}
        notes += Tally.of(lines[cut]).notes(f"{path}: would cut", f"to {limit} tokens")
    return found | {"notes": notes}


def as_text(found: dict[str, Any]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            value = [f"{key}: {spell(each)}" for key, each in value.items()]
        if isinstance(value, list):
            more = [f"and {len(value) - _CLASSES_SHOWN:,} more"] * (len(value) > _CLASSES_SHOWN)
            return ", ".join(value[:_CLASSES_SHOWN] + more)
        return (
            f"{value:,g}" if isinstance(value, float) else "none" if value is None else str(value)
        )

    lines = [f"{key:<10} {spell(value)}" for key, value in found.items() if key != "notes"]
    return "\n".join([*lines, *(f"{'note':<10} {note}" for note in found["notes"])])


def _with_any_label(path: Path, wanted: Wanted) -> Columns:
    """A file for prediction has none."""
    try:
        return find_columns(path, wanted)
    except NoHeader:
        if not wanted.is_label_default:
            raise
    return find_columns(
        path, Wanted(wanted.texts, "", wanted.are_texts_defaults, needs_label=False)
    )


def _describe_labels(labels: Labels, targets: np.ndarray) -> dict[str, Any]:
    if not labels.are_classes:
        return {"kind": "score", "scores": _spread(labels.decode(targets))}
    counts = np.bincount(targets.astype(np.int64), minlength=labels.classes).tolist()
    return {"kind": "classes", "classes": dict(zip(labels.names, counts, strict=True))}


def _spread(values: np.ndarray) -> dict[str, float]:
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1]).tolist()
    return dict(zip(("min", "median", "95%", "max"), quantiles, strict=True))


def _token_lengths(model: str, columns: list[list[str]]) -> tuple[np.ndarray, np.ndarray, int]:
    # These take seconds to import.
    from minbert_fast.data.tokens import tokenise
    from minbert_fast.encoder.family import longest_sequence
    from minbert_fast.tasks.saving import load_config, load_tokenizer, loading

    with loading(model):
        tokenizer = load_tokenizer(model, config := load_config(model))
    tokens = tokenise(tokenizer, columns, limit := longest_sequence(config))
    return tokens.lengths, tokens.cut, limit
