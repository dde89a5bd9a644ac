"""Writes predictions and vectors as they come."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from minbert_fast.storing import staged

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+@-]")


def as_text(cell: Any) -> Any:
    """With a ' before it, where a spreadsheet would compute it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


class PredictionTable:
    def __init__(self, out: TextIO, fields: Sequence[str], classes: Sequence[str] = ()) -> None:
        self._writer, self._width = csv.writer(out, lineterminator="\n"), len(fields) + len(classes)
        self._writer.writerow(["id", *fields, *(f"probability_{name}" for name in classes)])

    def write(self, name: str, values: Sequence[Any] | None) -> None:
        """values: those of the fields, and then the probabilities."""
        cells = ["" if value is None else str(value) for value in values or [None] * self._width]
        self._writer.writerow([name, *cells])


def write_vectors(path: Path, blocks: Iterable[np.ndarray], width: int) -> int:
    """Returns the number of rows."""
    with staged(path) as partial, partial.open("wb") as file:

        def write_header(rows: int) -> None:
            # NumPy pads it so that the first axis can grow in place.
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(count := 0)
        for block in blocks:
            file.write(block.astype("<f4").tobytes())
            count += len(block)
        file.seek(0)
        write_header(count)
    return count
