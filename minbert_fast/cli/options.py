"""The flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from minbert_fast.data.columns import Reading

File = Annotated[Path, Argument(metavar="FILE")]
Texts = Annotated[
    list[str] | None,
    Option("--text", metavar="COLUMN", help="Twice for a pair. Default: one with a usual name."),
]
Label = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Repeat it for a 0/1 column a label. Default: a usual name."),
]
NoHeader = Annotated[bool, Option("--no-header", help="The columns are named 1, 2, 3.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Such as cp1252 or utf-16. Default: UTF-8.")
]
Ignored = Annotated[
    list[str] | None,
    Option(metavar="VALUE", help="Rows with this label count as unlabelled. Repeatable."),
]
TrustsCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]
KindFlag = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="classes, ordered, score, multi-label, tagging, question-answering, retrieval, "
        "reranking or masked-words. Default: as the file looks.",
    ),
]


def reading_of(no_header: bool, encoding: str | None, ignored: list[str] | None) -> "Reading":
    from minbert_fast.data.columns import Reading
    from minbert_fast.data.text import check_encoding

    return Reading(no_header, check_encoding(encoding or "UTF-8"), tuple(ignored or ()))
