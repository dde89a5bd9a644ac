"""Predictions in the format that Stanford's CS224N grades."""

from collections.abc import Sequence
from typing import Any, TextIO

from minbert_fast.errors import InputError

# As the course's own code spells them.
_SUBMISSION_COLUMNS = {
    "sst": "Predicted_Sentiment",
    "quora": "Predicted_Is_Paraphrase",
    "sts": "Predicted_Similiary",
}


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
