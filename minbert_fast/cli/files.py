"""`inspect`, `download` and `compare`: the commands that need no model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from minbert_fast.cli.exits import one_line_errors, unwinding_on_signals
from minbert_fast.cli.options import (
    Encoding,
    File,
    Ignored,
    KindFlag,
    Label,
    NoHeader,
    Texts,
    TrustsCode,
    reading_of,
)
from minbert_fast.storing import as_json


@one_line_errors()
def inspect(
    file: File,
    texts: Texts = None,
    label: Label = None,
    kind: KindFlag = None,
    no_header: NoHeader = False,
    encoding: Encoding = None,
    ignore_label: Ignored = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Read it as sst, quora or sts.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Also count in this model's tokens.")
    ] = None,
    wants_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    trust_remote_code: TrustsCode = False,
) -> None:
    """Show how a file is read: its columns, labels and lengths, and the rows left out."""
    from minbert_fast.training.inspection import as_text, inspect_file

    reading = reading_of(no_header, encoding, ignore_label)
    found = inspect_file(file, task, texts, label, kind, model, reading, trust_remote_code)
    print(as_json(found) if wants_json else as_text(found))


@one_line_errors()
@unwinding_on_signals()
def download(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Fetch SST-5, QQP and STS-B from the Hugging Face Hub, into a folder that --data takes."""
    from minbert_fast.course.download import download

    counts, notes = download(folder)
    print(*notes, sep="\n", file=sys.stderr)
    print(as_json(counts))


@one_line_errors()
def compare(runs: Annotated[list[Path], Argument(metavar="RUN...")]) -> None:
    """Print finished runs side by side."""
    from minbert_fast.report.comparison import compare_runs

    print(compare_runs(runs))
