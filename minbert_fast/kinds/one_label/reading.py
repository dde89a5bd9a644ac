"""Reads a table with one label a row. No row is left out without a note."""

import sys
from array import array
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Shelf, Text
from minbert_fast.data.spellings import plain_numbers, score
from minbert_fast.errors import InputError
from minbert_fast.kinds.kind import Stated
from minbert_fast.kinds.one_label.classes import MAX_CLASSES, Classes, Ordered
from minbert_fast.kinds.one_label.doubts import doubts
from minbert_fast.kinds.one_label.inferring import infer_labels
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.score import Score


def learn(rows: CompleteRows, kind: str | None, stated: Stated) -> tuple[Examples, Labels]:
    column = rows.columns.label
    if stated.range:
        return read_examples(rows, Score(column, *stated.range))
    if stated.classes:
        classes = Ordered if kind == Ordered.name else Classes
        return read_examples(rows, classes(column, stated.classes))
    examples, labels = read_examples(rows, None, kind)
    if isinstance(labels, Classes):
        labels = labels.with_rare_positive(examples.labels)
    return examples, labels


def read_examples(
    rows: CompleteRows, labels: Labels | None, kind: str | None = None
) -> tuple[Examples, Labels]:
    """Without `labels`, it works them out from the file and `kind`."""
    path, column = rows.columns.path, rows.columns.label
    texts: list[list[Text]] = [[] for _ in rows.columns.texts]
    lines, words, shelf = array("q"), 0, Shelf()
    spellings: list[str] = []
    first_lines: dict[str, int] = {}
    for numbers, (*columns, found) in rows.blocks():
        for row in _telling_rows(rows, found, first_lines):
            line, label = numbers[row], found[row]
            if label not in first_lines:
                first_lines[label] = line
                if labels and not rows.is_unlabelled(label, labels):
                    rows.target(labels, line, label)
                elif score(label) is None:
                    words += 1
        for each, values in zip(texts, columns, strict=True):
            each.extend(shelf.keeping_long(values))
        lines.extend(numbers)
        spellings.extend(map(sys.intern, found))
        if words > 4 * MAX_CLASSES:  # Well past the limit, as one class may have several spellings.
            break

    unlabelled = _unlabelled(rows, first_lines, labels)
    first_lines = {label: line for label, line in first_lines.items() if label not in unlabelled}
    if unlabelled:
        for line, label in zip(lines, spellings, strict=True):
            if label in unlabelled:
                rows.skip_unlabelled(line, label)
    if not first_lines:
        raise rows.nothing_left()
    notes = rows.notes
    if labels is None:
        try:
            labels = infer_labels(path, column, first_lines, kind)
        except InputError as error:  # The rows that were left out may be the cause.
            raise InputError("; ".join([str(error), *notes])) from None
        counts = Counter(filter(first_lines.__contains__, spellings))
        notes += [f"{path}: {note}" for note in doubts(labels, counts)]
    targets = {label: rows.target(labels, line, label) for label, line in first_lines.items()}
    targets |= dict.fromkeys(unlabelled, np.nan)
    encoded = np.fromiter((targets.get(label, np.inf) for label in spellings), float)
    unseen = np.flatnonzero(np.isinf(encoded)).tolist()  # Between a block's extremes.
    if labels.are_classes:
        encoded[unseen] = [rows.target(labels, lines[row], spellings[row]) for row in unseen]
    else:
        encoded[unseen] = labels.encode([float(spellings[row]) for row in unseen])
    examples = Examples(path, texts, encoded, np.array(lines), notes)
    return examples.take(np.flatnonzero(~np.isnan(encoded))) if unlabelled else examples, labels


def _telling_rows(rows: CompleteRows, spellings: list[str], seen: Collection[str]) -> Sequence[int]:
    """Those of a block whose labels may say something new about the column."""
    if all(label in seen for label in set(spellings)):
        return []
    # With too many for classes, only the lowest and the highest of plain numbers matter.
    if len(seen) > 2 * MAX_CLASSES and (values := plain_numbers(spellings)):
        ignored = map(score, rows.columns.reading.ignored_labels)
        if set(values).isdisjoint(ignored):
            return sorted(values.index(extreme) for extreme in (min(values), max(values)))
    return range(len(spellings))


def _unlabelled(rows: CompleteRows, spellings: Collection[str], labels: Labels | None) -> set[str]:
    if labels is None and "+" in spellings:
        labels = Classes("", ("+", "-"))  # Beside a plus, a minus is a class.
    return {label for label in spellings if rows.is_unlabelled(label, labels)}
