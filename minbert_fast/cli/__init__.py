"""The `minbert-fast` commands. Each imports what it needs, so that `--help` is instant."""

import sys
from typing import Any

import typer

from minbert_fast.cli import files, kernels, predicting, training

_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}
app = typer.Typer(help="Fine-tune a stock BERT, fast.", no_args_is_help=True, **_PLAIN)
# For train.py, which takes the train command's flags with no command name.
launched = typer.Typer(**_PLAIN)


@app.callback()
def _print_utf8() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]


for command in (
    *(training.train, files.inspect, files.download, files.compare),
    *(predicting.evaluate, predicting.predict, predicting.embed, predicting.export),
    *(kernels.check, kernels.bench),
):
    app.command()(command)
launched.command()(training.train)
