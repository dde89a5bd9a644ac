"""The commands that use a trained model."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from minbert_fast.cli.exits import one_line_errors, unwinding_on_signals
from minbert_fast.cli.options import (
    Encoding,
    File,
    Ignored,
    Label,
    NoHeader,
    Texts,
    TrustsCode,
    reading_of,
)
from minbert_fast.storing import as_json


class _Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"


class _Format(StrEnum):
    stock = "stock"
    onnx = "onnx"


_Model = Annotated[Path, Argument(metavar="MODEL", help="A run's model/ folder, or a stock model.")]
_Task = Annotated[str | None, Option(metavar="NAME", help="Default: the model's only task.")]
_PrecisionFlag = Annotated[
    _Precision, Option(help="auto is fp32. int8 is faster on a CPU, and bf16 or fp16 on a GPU.")
]


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """To search their objects for garbage, then and at the exit, takes a sixth of a short call."""
    if "torch" in sys.modules:  # The process is another program's.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@one_line_errors()
def evaluate(
    model: _Model,
    file: File,
    task: _Task = None,
    texts: Texts = None,
    label: Label = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
    ignore_label: Ignored = None,
    precision: _PrecisionFlag = _Precision.auto,
    compare: Annotated[
        bool, Option("--compare", help="Also score in fp32, to show what --precision costs.")
    ] = False,
    trust_remote_code: TrustsCode = False,
) -> None:
    """Score a trained model on a labelled file. Prints JSON."""
    with _lasting_imports():
        from minbert_fast.inference import commands

    reading = reading_of(no_header, encoding, ignore_label)
    scores = commands.evaluate(
        model, file, task, texts, label, precision.value, reading, trust_remote_code, compare
    )
    print(as_json(scores))


@one_line_errors()
def predict(
    model: _Model,
    file: File,
    task: _Task = None,
    texts: Texts = None,
    submission: Annotated[
        bool, Option("--submission", help="Print the format that Stanford's CS224N grades.")
    ] = False,
    corpus: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="For retrieval: the documents. Default: corpus.jsonl beside FILE."
        ),
    ] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="For retrieval: documents a query.")] = 10,
    no_header: NoHeader = False,
    encoding: Encoding = None,
    ignore_label: Ignored = None,
    precision: _PrecisionFlag = _Precision.auto,
    trust_remote_code: TrustsCode = False,
) -> None:
    """Predict each row of a file. Prints CSV or JSON Lines, in the file's order."""
    with _lasting_imports():
        from minbert_fast.inference import commands

    reading = reading_of(no_header, encoding, ignore_label)
    commands.predict(
        model,
        file,
        task,
        texts,
        precision.value,
        submission,
        reading,
        trust_remote_code,
        corpus,
        top,
    )


@one_line_errors()
@unwinding_on_signals()
def embed(
    model: _Model,
    file: File,
    output: Annotated[Path, Option(metavar="FILE", help="The .npy file to write.")],
    text: Annotated[
        str | None,
        Option(
            "--text",
            "--column",
            metavar="COLUMN",
            help="Default: one with a usual name; for a .txt file, each line.",
        ),
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Pool as this task does.")] = None,
    prompt_name: Annotated[
        str | None,
        Option(
            metavar="NAME", help="One of a sentence-transformers model's prompts, such as query."
        ),
    ] = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
    ignore_label: Ignored = None,
    precision: _PrecisionFlag = _Precision.auto,
    trust_remote_code: TrustsCode = False,
) -> None:
    """Write a vector for each text of a file."""
    with _lasting_imports():
        from minbert_fast.inference import commands

    reading = reading_of(no_header, encoding, ignore_label)
    about = commands.embed(
        model, file, output, text, task, precision.value, reading, prompt_name, trust_remote_code
    )
    print(as_json(about))


@one_line_errors()
@unwinding_on_signals()
def export(
    model: _Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    task: _Task = None,
    form: Annotated[
        _Format, Option("--format", help="stock is for transformers or sentence-transformers.")
    ] = _Format.stock,
    trust_remote_code: TrustsCode = False,
) -> None:
    """Save one task as a model that runs without this package. Prints how to use it."""
    with _lasting_imports():
        from minbert_fast.inference import commands

    print(commands.export(model, task, output, trust_remote_code, form.value))
