"""`check` and `bench`: the kernels' results and their speed, on this machine."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from minbert_fast.cli.exits import one_line_errors


@one_line_errors()
def check() -> None:
    """Check each active kernel against its reference, on this device."""
    from minbert_fast.bench.check import check, report

    if report(check()):
        raise typer.Exit(1)


class _Size(StrEnum):
    tiny = "tiny"
    quick = "quick"
    full = "full"


@one_line_errors()
def bench(
    size: Annotated[
        _Size, Option(help="quick: SST's lengths. full: every case and peer. tiny: a toy model.")
    ] = _Size.quick,
    only: Annotated[str, Option(metavar="TEXT", help="The cases with TEXT in their names.")] = "",
    against: Annotated[
        list[str] | None, Option(metavar="PEER", help="Only the peer of this name. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="DIR", help="For bench.json and bench.png. Default: a new folder in runs/."),
    ] = None,
) -> None:
    """Time the kernels and whole steps beside their peers."""
    from minbert_fast.bench.suite import run

    results = run(size.value, only, output, against or ())
    print(results.tables())
    if results.failed_cases:
        raise typer.Exit(1)
