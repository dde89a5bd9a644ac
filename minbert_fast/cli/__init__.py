"""The `minbert-fast` commands. Each imports what it needs, so that `--help` is instant."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from minbert_fast.cli.exits import one_line_errors, unwinding_on_signals
from minbert_fast.errors import InputError
from minbert_fast.storing import as_json

if TYPE_CHECKING:
    from minbert_fast.data.columns import Reading

_PLAIN = {"add_completion": False, "rich_markup_mode": None, "pretty_exceptions_enable": False}
app = typer.Typer(help="Fine-tune a stock BERT, fast.", no_args_is_help=True, **_PLAIN)  # type: ignore[arg-type]
# For train.py, which takes the train command's flags with no command name.
launched = typer.Typer(**_PLAIN)  # type: ignore[arg-type]


@app.callback()
def _print_utf8() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]


_File = Annotated[Path, Argument(metavar="FILE")]
_Texts = Annotated[
    list[str] | None,
    Option("--text", metavar="COLUMN", help="Twice for a pair. Default: one with a usual name."),
]
_Label = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Default: one with a usual name.")
]
_NoHeader = Annotated[bool, Option("--no-header", help="The columns are named 1, 2, 3.")]
_Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Such as cp1252 or utf-16. Default: UTF-8.")
]
_Ignored = Annotated[
    list[str] | None,
    Option(metavar="VALUE", help="Rows with this label count as unlabelled. Repeatable."),
]
_KindFlag = Annotated[
    str | None,
    Option(metavar="NAME", help="classes, ordered or score. Default: as the labels look."),
]


def _one_label(columns: list[str] | None) -> str | None:
    if columns and len(set(columns)) > 1:
        raise InputError(f"--label is given as {' and '.join(columns)}; a task takes one label")
    return columns[0] if columns else None


def _reading(no_header: bool, encoding: str | None, ignored: list[str] | None) -> "Reading":
    from minbert_fast.data.columns import Reading
    from minbert_fast.data.text import check_encoding

    return Reading(no_header, check_encoding(encoding or "UTF-8"), tuple(ignored or ()))


@app.command()
@launched.command()
@one_line_errors()
def train(
    train_file: Annotated[
        str | None, Option("--train", metavar="FILE", help="A task of your own.")
    ] = None,
    dev: Annotated[
        str | None, Option(metavar="FILE", help="Default: a tenth of --train is set aside.")
    ] = None,
    texts: _Texts = None,
    label: _Label = None,
    kind: _KindFlag = None,
    no_header: _NoHeader = False,
    encoding: _Encoding = None,
    ignore_label: _Ignored = None,
    task: Annotated[
        str, Option(metavar="NAME", help="The task that the flags above describe.")
    ] = "task",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A DeepSpeed config; ours is its minbert section.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="SST-5, Quora and STS. Default, without --train: a tiny bundled sample.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="A Hub name or a folder. Default: google-bert/bert-base-uncased."
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
    max_steps: Annotated[
        int | None, Option(metavar="N", help="Train for N steps; the schedule is fitted to them.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last complete checkpoint in --output.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Override a setting by its dotted path. Repeatable."
        ),
    ] = None,
    local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Fine-tune BERT on your tasks, or on SST-5, Quora and STS at once."""
    from minbert_fast.training.stopping import Stopped, StopRequests

    stop_requests = StopRequests()  # Before the slow imports.

    from minbert_fast.settings.loading import load_config
    from minbert_fast.training.job import prepare
    from minbert_fast.training.loop import Trainer
    from minbert_fast.training.ranks import Ranks
    from minbert_fast.training.storage.checkpoints import saved_default_recipe

    ranks = Ranks.from_environment()
    with ranks.disconnecting():
        flags = {"data": data, "model": model, "max_steps": max_steps}
        own = {"train": train_file, "dev": dev, "text": texts, "kind": kind}
        own["label"] = _one_label(label)
        reading = {
            "no_header": no_header or None,
            "encoding": encoding,
            "ignore_label": ignore_label,
        }
        recipe = saved_default_recipe(output) if resume and output else None
        loaded = load_config(
            config, assignments or (), flags, ranks.count, (task, own), recipe, reading
        )
        results, status = None, 0
        try:
            results = Trainer(prepare(loaded, output, resume, ranks), stop_requests).run()
        except Stopped as stop:
            status = stop.exit_status
    if results:
        print(as_json({key: results[key] for key in ("dev", "train")}))
    if status:
        raise typer.Exit(status)


@app.command()
@one_line_errors()
def inspect(
    file: _File,
    texts: _Texts = None,
    label: _Label = None,
    kind: _KindFlag = None,
    no_header: _NoHeader = False,
    encoding: _Encoding = None,
    ignore_label: _Ignored = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Read it as sst, quora or sts.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Also count in this model's tokens.")
    ] = None,
    wants_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how a file is read: its columns, labels and lengths, and the rows left out."""
    from minbert_fast.training.inspection import as_text, inspect_file

    reading = _reading(no_header, encoding, ignore_label)
    found = inspect_file(file, task, texts, _one_label(label), kind, model, reading)
    print(as_json(found) if wants_json else as_text(found))


@app.command()
@one_line_errors()
@unwinding_on_signals()
def download(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Fetch SST-5, QQP and STS-B from the Hugging Face Hub, into a folder that --data takes."""
    from minbert_fast.course.download import download

    counts, notes = download(folder)
    print(*notes, sep="\n", file=sys.stderr)
    print(as_json(counts))


@app.command()
@one_line_errors()
def compare(runs: Annotated[list[Path], Argument(metavar="RUN...")]) -> None:
    """Print finished runs side by side."""
    from minbert_fast.report.comparison import compare_runs

    print(compare_runs(runs))


class _Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


_Model = Annotated[Path, Argument(metavar="MODEL", help="A run's model/ folder.")]
_Task = Annotated[str | None, Option(metavar="NAME", help="Default: the model's only task.")]
_PrecisionFlag = Annotated[_Precision, Option(help="bf16 is faster where the hardware has it.")]


@app.command()
@one_line_errors()
def evaluate(
    model: _Model,
    file: _File,
    task: _Task = None,
    texts: _Texts = None,
    label: _Label = None,
    no_header: _NoHeader = False,
    encoding: _Encoding = None,
    ignore_label: _Ignored = None,
    precision: _PrecisionFlag = _Precision.fp32,
) -> None:
    """Score a trained model on a labelled file. Prints JSON."""
    from minbert_fast.inference import commands

    reading, column = _reading(no_header, encoding, ignore_label), _one_label(label)
    scores = commands.evaluate(model, file, task, texts, column, precision.value, reading)
    print(as_json(scores))


@app.command()
@one_line_errors()
def predict(
    model: _Model,
    file: _File,
    task: _Task = None,
    texts: _Texts = None,
    submission: Annotated[
        bool, Option("--submission", help="Print the format that Stanford's CS224N grades.")
    ] = False,
    no_header: _NoHeader = False,
    encoding: _Encoding = None,
    ignore_label: _Ignored = None,
    precision: _PrecisionFlag = _Precision.fp32,
) -> None:
    """Predict each row of a file. Prints CSV, in the file's order."""
    from minbert_fast.inference import commands

    reading = _reading(no_header, encoding, ignore_label)
    commands.predict(model, file, task, texts, precision.value, submission, reading)


@app.command()
@one_line_errors()
@unwinding_on_signals()
def embed(
    model: _Model,
    file: _File,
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
    no_header: _NoHeader = False,
    encoding: _Encoding = None,
    ignore_label: _Ignored = None,
    precision: _PrecisionFlag = _Precision.fp32,
) -> None:
    """Write a vector for each text of a file."""
    from minbert_fast.inference import commands

    reading = _reading(no_header, encoding, ignore_label)
    print(as_json(commands.embed(model, file, output, text, task, precision.value, reading)))


@app.command()
@one_line_errors()
@unwinding_on_signals()
def export(
    model: _Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    task: _Task = None,
) -> None:
    """Save one task as a stock model, which runs without this package. Prints how to use it."""
    from minbert_fast.inference import commands

    print(commands.export(model, task, output))


@app.command()
@one_line_errors()
def check() -> None:
    """Check each active kernel against its reference, on this device."""
    from minbert_fast.bench.check import check

    failures = 0
    for verdict in check():
        print(verdict.line, flush=True)
        failures += not verdict.passed
    if failures:
        raise typer.Exit(1)


class _Size(StrEnum):
    tiny = "tiny"
    quick = "quick"
    full = "full"


@app.command()
@one_line_errors()
def bench(
    size: Annotated[
        _Size, Option(help="quick: SST's lengths. full: every case and peer. tiny: a toy model.")
    ] = _Size.quick,
    only: Annotated[str, Option(metavar="TEXT", help="The cases with TEXT in their names.")] = "",
    output: Annotated[
        Path | None,
        Option(metavar="DIR", help="For bench.json and bench.png. Default: a new folder in runs/."),
    ] = None,
) -> None:
    """Time the kernels and whole steps beside their peers."""
    from minbert_fast.bench.suite import run

    print(run(size.value, only, output))
