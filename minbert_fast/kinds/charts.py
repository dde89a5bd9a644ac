"""What the plots of a run's page share. Draw them under `plain_text`, as they hold users' text."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY = "#aab2bb"


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    uri: str


@contextmanager
def plain_text() -> Iterator[None]:
    """No $ starts a formula, and the browser's fonts draw any script."""
    style: Any = {"text.parse_math": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def shown(text: str, width: int) -> str:
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.2, 2.9), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def finish(axes: Axes, title: str, note: str) -> Plot:
    figure, svg = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        style = {"frameon": False, "columnspacing": 1, "handlelength": 1.2}
        figure.legend(loc="outside upper center", ncols=4, **style)
    # With no date and a fixed salt, the same run gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "minbert"}):
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    encoded = base64.b64encode(svg.getvalue()).decode()
    return Plot(title, note, f"data:image/svg+xml;base64,{encoded}")
