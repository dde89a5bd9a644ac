"""The page's table of precision, recall and F1, for each label or type of entity."""

from collections.abc import Sequence

import numpy as np

from minbert_fast.kinds.kind import Table

_MOST_LISTED = 200


def f1_table(
    what: str, names: Sequence[str], hits: np.ndarray, wanted: np.ndarray, said: np.ndarray
) -> Table:
    """The three arrays have a count for each name."""

    def share(part: float, whole: float) -> str:
        return f"{part / whole:.2f}" if whole else "-"

    listed = sorted(
        np.flatnonzero(wanted + said).tolist(), key=lambda x: hits[x] / (wanted[x] + said[x])
    )
    note = "The lowest F1 comes first. A dash marks a share of no examples."
    if len(listed) > _MOST_LISTED:
        note += f" {len(listed) - _MOST_LISTED:,} better ones are left out."
    rows: list[tuple[str, ...]] = [
        (
            names[x],
            f"{wanted[x]:,}",
            share(hits[x], said[x]),
            share(hits[x], wanted[x]),
            share(2 * hits[x], wanted[x] + said[x]),
        )
        for x in listed[:_MOST_LISTED]
    ]
    return Table(f"By {what}", note, (what.title(), "Examples", "Precision", "Recall", "F1"), rows)
