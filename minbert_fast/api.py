"""`train`: a run from Python, which leaves the process as it found it."""

import json
import os
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from minbert_fast.data.rows import cell_text
from minbert_fast.data.sources.memory import InMemory
from minbert_fast.errors import InputError, naming_keywords
from minbert_fast.settings.loading import as_setting
from minbert_fast.storing import as_json
from minbert_fast.training.loop import Trainer
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.request import Request
from minbert_fast.training.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from minbert_fast.inference.predictor import Predictor

AnyPath = str | os.PathLike[str]

# Dropout draws from torch's one generator, so two runs at once would not be repeatable.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run."""

    metrics: dict[str, Any]
    """As in its metrics.json."""
    folder: Path
    _trusts_code: bool = False

    @cached_property
    def predictor(self) -> "Predictor":
        """Its model, loaded on first use."""
        from minbert_fast.inference.predictor import Predictor

        return Predictor(self.folder / "model", trust_remote_code=self._trusts_code)

    def __repr__(self) -> str:
        return f"Run(folder={str(self.folder)!r}, dev={self.metrics['dev']})"


def train(
    data: Any = None,
    *,
    dev: Any = None,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    kind: str | None = None,
    task: str = "task",
    no_header: bool = False,
    encoding: str | None = None,
    ignore_label: Any = None,
    model: AnyPath | None = None,
    output: AnyPath | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    metric: str | None = None,
    precision: str | None = None,
    resume: bool = False,
    config: AnyPath | Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Run:
    """Fine-tunes an encoder, writes the run to a folder, and returns it.

        run = train(frame, text="body", label="verdict")
        run.predictor.predict(["A fine film."])

    Args:
        data: A DataFrame, a `datasets.Dataset`, a list of dicts, a dict of columns or a file's
            path. A folder's path stands for the three built-in tasks. Leave it out where `config`
            names the files.
        dev: A table or a file to score on. By default a tenth of `data` is set aside.
        text: The text's column, or a pair's two. By default one with a usual name.
        label: The label's column, or a column of 0 and 1 for each of several labels. By default one
            with a usual name.
        kind: "classes", "ordered", "score", "multi-label", "tagging", "question-answering",
            "retrieval", "reranking" or "masked-words". By default as the data looks.
        task: The task's name, in the metrics and in the model.
        no_header: The columns are named 1, 2, 3.
        encoding: Of the files. By default UTF-8.
        ignore_label: A label, or a list of them, that marks a row as unlabelled.
        model: A Hub name or a folder. By default google-bert/bert-base-uncased.
        output: The run's folder. By default a new one under runs/.
        epochs: The passes over the data. By default as many as suit its size.
        lr: The peak learning rate. By default one that suits the model.
        batch_size: The examples in a step.
        max_steps: The run's length, in place of `epochs`.
        metric: The score that chooses the best weights, such as "macro_f1" or "auc".
        precision: "auto", "fp32", "bf16", "fp16" or "int8".
        resume: Goes on from the last checkpoint in `output`.
        config: A config's path, or its content. It takes the place of the default recipe.
        settings: Single settings by their dotted paths, such as {"minbert.seed": 1}.
        trust_remote_code: Runs the Python code that comes with the model, if it has any.

    Raises:
        InputError: The data, a keyword or the model is unusable, or training diverged.
        KeyboardInterrupt: After an interrupt, once a checkpoint is saved.
    """
    if data is None and not (config or settings):
        raise InputError("data is None; give a table or a path, or a config that names the files")
    is_folder = _is_path(data) and _path(data).is_dir()
    tables: dict[str, InMemory] = {}
    request = Request(
        train=None if is_folder else _source("data", data, tables),
        dev=_source("dev", dev, tables),
        text=_cells(text),
        label=label if isinstance(label, str) else _cells(label),
        kind=kind,
        task=task,
        no_header=no_header,
        encoding=encoding,
        ignore_label=_cells(ignore_label),
        data=os.fspath(data) if is_folder else None,
        model=os.fspath(model) if isinstance(model, os.PathLike) else model,
        trust_remote_code=trust_remote_code,
        output=None if output is None else _path(output),
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        max_steps=max_steps,
        metric=metric,
        precision=precision,
        resume=resume,
        config=config if config is None or isinstance(config, Mapping) else _path(config),
        assignments=[f"{key}={as_setting(value)}" for key, value in (settings or {}).items()],
        tables=tables,
    )
    on_gpu = Ranks.from_environment().device.type == "cuda"
    try:
        with (
            _ONE_AT_A_TIME,
            naming_keywords(),
            torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)),
            torch.inference_mode(False),  # This turns gradients on, too.
            request.prepared() as job,
        ):
            metrics = Trainer(job, StopRequests([signal.SIGINT])).run()
    except Stopped:
        raise KeyboardInterrupt from None
    return Run(
        json.loads(as_json(metrics)), job.output.absolute(), job.config.settings.trust_remote_code
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _path(value: AnyPath) -> Path:
    return Path(value).expanduser()


def _source(keyword: str, value: Any, tables: dict[str, InMemory]) -> str | None:
    """The name that the settings know it by."""
    if value is None or _is_path(value):
        return value if value is None else os.fspath(value)
    tables[name := f"<{keyword}>"] = InMemory(keyword, value)
    return name


def _cells(value: Any) -> list[str] | None:
    if value is None:
        return None
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return [cell_text(each) for each in (value if is_several else [value])]
