"""Writes predictions and vectors as they come."""

import csv
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from safetensors import SafetensorError

from minbert_fast.errors import InputError, first_line

# As the course's own code spells them.
_SUBMISSION_COLUMNS = {
    "sst": "Predicted_Sentiment",
    "quora": "Predicted_Is_Paraphrase",
    "sts": "Predicted_Similiary",
}
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+@-]")


def as_text(cell: Any) -> Any:
    """With a ' before it, where a spreadsheet would compute it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


class PredictionTable:
    def __init__(self, out: TextIO, classes: Sequence[str]) -> None:
        self._writer, self._width = csv.writer(out, lineterminator="\n"), 1 + len(classes)
        self._writer.writerow(["id", "prediction", *(f"probability_{name}" for name in classes)])

    def write(self, name: str, values: Sequence[Any] | None) -> None:
        """values: the prediction and then the probabilities."""
        self._writer.writerow([name, *(map(str, values) if values else [""] * self._width)])


class Submission:
    def __init__(self, out: TextIO, task: str) -> None:
        if task not in _SUBMISSION_COLUMNS:
            raise InputError(f"--submission is for the course's tasks, and {task} is not one")
        self._out, self._task = out, task
        out.write(f"id \t {_SUBMISSION_COLUMNS[task]} \n")

    def write(self, name: str, values: Sequence[Any] | None) -> None:
        if "," in name or "\n" in name:
            raise InputError(f"a submission cannot hold the id {name!r:.60}: it has no quoting")
        # The course's code rounds a sigmoid for paraphrases, and so writes 0.0 and 1.0.
        value = "" if not values else float(values[0]) if self._task == "quora" else values[0]
        self._out.write(f"{name} , {value!s} \n")


@contextmanager
def staged(final: Path) -> Iterator[Path]:
    """A path that takes the name `final` once it is complete."""
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".partial", ".", final.parent))
        try:
            yield scratch / "output"
            (scratch / "output").replace(final)
        finally:
            shutil.rmtree(scratch)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot write {final}: {cause}") from None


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
