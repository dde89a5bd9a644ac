"""`inspect`: how a file is read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minbert_fast import kinds
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.columns import Columns, NoHeader, Reading, Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import spread
from minbert_fast.data.long_texts import Text
from minbert_fast.data.rows import Tally
from minbert_fast.errors import InputError
from minbert_fast.kinds.kind import Stated

_CLASSES_SHOWN = 20


def inspect_file(
    path: Path,
    task: str | None,
    texts: list[str] | None,
    label: str | None,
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
    rows = CompleteRows(columns := _with_any_label(path, wanted, reading))
    if columns.label:
        if task:
            examples, labels = BUILT_IN[task].kind.read(rows), BUILT_IN[task].kind
        else:
            examples, labels = kinds.learn(rows, kind, Stated())
        by_column, lines, notes = examples.texts, examples.lines, examples.notes
        described = {"kind": labels.name} | labels.describe(examples.labels)
    else:
        numbers, by_row, _ = zip(*rows, strict=True)
        by_column, lines = [list(each) for each in zip(*by_row, strict=True)], np.array(numbers)
        described = {"kind": None}
        notes = [*rows.notes, "no column has a usual label's name; --label names one"]
    words = np.sum([[len(str(text).split()) for text in each] for each in by_column], axis=0)
    found = {
        "format": columns.table.form,
        "text": list(columns.texts),
        "label": columns.label or None,
        "examples": len(lines),
        "skipped": rows.skipped,
        **described,
        "words": spread(words),
    }
    if model:
        found_in_tokens, more_notes = _in_tokens(model, by_column, lines, trusts_code)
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


def _with_any_label(path: Path, wanted: Wanted, reading: Reading) -> Columns:
    """A file for prediction has none."""
    try:
        return find_columns(path, wanted, reading)
    except NoHeader:
        if wanted.is_label_default:
            with suppress(NoHeader):
                return find_columns(path, replace(wanted, label="", needs_label=False), reading)
        raise


def _in_tokens(
    model: str, columns: list[list[Text]], lines: np.ndarray, trusts_code: bool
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
    notes = Tally.of(lines[tokens.cut]).notes("would cut", f"to {limit} tokens")
    found = {"tokens": spread(tokens.lengths), "truncated": int(tokens.cut.sum())}
    return found, notes + case_notes(model, tokenizer) + unknown_token_notes(tokenizer, [tokens])
