"""Notes on labels that are read as they stand, and that may be slips."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from minbert_fast.data.spellings import class_key, number, quoted, score
from minbert_fast.errors import option
from minbert_fast.kinds.one_label.labels import Labels

_FOR_NO_LABEL = {"na", "n.a.", "none", "nil", "?", "unknown", "missing", "unlabelled", "unlabeled"}
_NUMBERS_FOR_NO_LABEL = (-1, -9, -99, -100, -999)
_MOST_NOTES = 5
_MOST_COMPARED = 200
_RARE = 10  # Times fewer rows.


def doubts(labels: Labels, counts: Mapping[str, int]) -> list[str]:
    """`counts` has the rows of each spelling."""
    if labels.are_classes:
        by_class: Counter[str] = Counter()
        for spelling, count in counts.items():
            by_class[labels.names[int(labels.parse(spelling) or 0)]] += count
        counts = by_class
    notes = [
        f"{labels.column} is {quoted(label)} in {counts[label]:,} row(s); if that means no label, "
        f"add {option('ignore_label', label)}"
        for label in _stand_ins(labels, counts)
    ]
    if labels.are_classes:
        notes += look_alikes("classes", counts)
    elif len(counts) < _MOST_COMPARED:
        notes += [
            f"{quoted(first)} and {quoted(second)} are one score; if they are codes, add "
            f"{option('kind', 'classes')}"
            for first, second in _twins(counts)
            if score(first) == score(second) and class_key(first) != class_key(second)
        ][:1]
    return notes[:_MOST_NOTES]


def look_alikes(what: str, counts: Mapping[str, int]) -> list[str]:
    return [
        f"the {what} {quoted(first)} ({counts[first]:,}) and {quoted(second)} "
        f"({counts[second]:,}) look alike; if they are one, mend the file"
        for first, second in _twins(counts)
    ][:_MOST_NOTES]


def _stand_ins(labels: Labels, counts: Mapping[str, int]) -> Iterator[str]:
    yield from (label for label in counts if class_key(label) in _FOR_NO_LABEL)
    values = {label: value for label in counts if (value := score(label)) is not None}
    below_zero = {value for value in values.values() if value < 0}
    if len(below_zero) == 1 and min(below_zero) in _NUMBERS_FOR_NO_LABEL:
        label = min(values, key=values.__getitem__)
        # -1 and 1 are usual for bad and good.
        is_a_pole = max(values.values()) == -values[label]
        if not is_a_pole or _RARE * counts[label] <= max(counts.values()):
            yield label


def _twins(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Each pair has the commoner first."""
    names = sorted(counts, key=lambda name: -counts[name])
    groups = defaultdict(list)
    for name in names:
        groups[_bare(name)].append(name)
    for first, *others in groups.values():
        yield from ((first, other) for other in others)
    words = {key: group[0] for key, group in groups.items() if isinstance(key, str)}
    if len(words) <= _MOST_COMPARED:
        for key, rare in words.items():
            common = [x for x, name in words.items() if counts[name] >= _RARE * counts[rare]]
            for close in difflib.get_close_matches(key, common, n=1, cutoff=0.85):
                yield words[close], rare


def _bare(name: str) -> str | float:
    if (value := number(name)) is not None:
        return value
    letters = unicodedata.normalize("NFKD", str(class_key(name)))
    return re.sub(r"""[\s.,;:!"'\u0300-\u036f\u2018-\u201d\u3002]|-(?=\w)""", "", letters)
