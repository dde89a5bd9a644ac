"""`inspect`: how a file is read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast import kinds
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.columns import NoHeader, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples, spread
from minbert_fast.data.long_texts import Text
from minbert_fast.data.rows import Tally
from minbert_fast.errors import InputError
from minbert_fast.kinds.kind import Kind, Stated

_CLASSES_SHOWN = 20


def inspect_file(
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: list[str] | None,
    kind: str | None,
    model: str | None,
    reading: Reading,
    trusts_code: bool = False,
) -> dict[str, Any]:
    if task is not None and task not in BUILT_IN:
        raise InputError(f"--task takes {', '.join(BUILT_IN)}; for a task of yours, leave it out")
    if kind is not None and kind not in kinds.KINDS:
        raise InputError(f"--kind is {kind}; expected one of {', '.join(kinds.KINDS)}")
    if task and kind:
        raise InputError(f"{task} has labels of its own kind; leave out --task or --kind")
    wanted = (BUILT_IN[task].wanted if task else Wanted()).given(texts, label)
    rows, examples, labels = _read(path, wanted, reading, task, kind)
    columns, more = rows.columns, {}
    if examples and labels:
        described = {"kind": labels.name} | labels.describe(examples.labels)
        if examples.documents is not None:
            more = {"documents": len(examples.documents)}
        examples = labels.as_in_file(examples)
        by_column, lines, notes = examples.texts, examples.lines, examples.notes
    else:
        numbers, by_row, _ = zip(*rows, strict=True)
        by_column, lines = [list(each) for each in zip(*by_row, strict=True)], np.array(numbers)
        described = {"kind": None}
        notes = [*rows.notes, "no column has a usual label's name; --label names one"]
    words = np.sum([[len(str(text).split()) for text in each] for each in by_column], axis=0)
    found = {
        "format": columns.table.form,
        "text": list(columns.texts),
        "label": list(columns.labels) if columns.more_labels else columns.label or None,
        "examples": len(lines),
        "skipped": rows.skipped,
        **described,
        **more,
        "words": spread(words),
    }
    if model:
        cuts = labels is None or labels.cuts_texts
        found_in_tokens, more_notes = _in_tokens(model, by_column, lines, cuts, trusts_code)
        found |= found_in_tokens
        notes += [f"{path}: {note}" for note in more_notes]
    return found | {"notes": notes}


def as_text(found: dict[str, Any]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            value = [f"{key}: {spell(each)}" for key, each in value.items()]
        if isinstance(value, list):
            shown, more = ", ".join(value[:_CLASSES_SHOWN]), len(value) - _CLASSES_SHOWN
            return f"{shown}, and {more:,} more" if more > 0 else shown
        if isinstance(value, float):
            return f"{value:,g}"
        return "none" if value is None else str(value)

    lines = [f"{key:<10} {spell(value)}" for key, value in found.items() if key != "notes"]
    return "\n".join([*lines, *(f"{'note':<10} {note}" for note in found["notes"])])


def _read(
    path: Path, wanted: Wanted, reading: Reading, task: str | None, kind: str | None
) -> tuple[CompleteRows, Examples | None, Kind | None]:
    """A file for prediction has no labels."""
    try:
        if task is None:
            return kinds.learn(path, wanted, reading, kind, Stated())
        known = BUILT_IN[task].kind
        return (rows := CompleteRows(known.columns(path, wanted, reading))), known.read(rows), known
    except NoHeader:
        if wanted.is_label_default:
            with suppress(NoHeader):
                columns = find_columns(path, replace(wanted, label="", needs_label=False), reading)
                return CompleteRows(columns), None, None
        raise


def _in_tokens(
    model: str, columns: list[list[Text]], lines: np.ndarray, cuts: bool, trusts_code: bool
) -> tuple[dict[str, Any], list[str]]:
    # These take seconds to import.
    from minbert_fast.data.tokenising import tokenise, unknown_token_notes
    from minbert_fast.model.files import loading
    from minbert_fast.model.stock_loading import (
        case_notes,
        load_config,
        load_tokenizer,
        longest_sequence,
    )

    with loading(model):
        tokenizer = load_tokenizer(model, config := load_config(model, trusts_code), trusts_code)
    tokens = tokenise(tokenizer, columns, limit := longest_sequence(config))
    action, how = ("would cut", "to") if cuts else ("would cover", "with windows of")
    notes = Tally.of(lines[tokens.cut]).notes(action, f"{how} {limit} tokens")
    found = {"tokens": spread(tokens.lengths), "truncated": int(tokens.cut.sum()) if cuts else 0}
    return found, notes + case_notes(model, tokenizer) + unknown_token_notes(tokenizer, [tokens])
