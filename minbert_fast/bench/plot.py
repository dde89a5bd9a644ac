"""Draws each case's ratio against its fastest peer."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from minbert_fast.bench.duel import Duel

_AHEAD, _BEHIND = "#0072b2", "#d55e00"


def closest_contests(duels: Sequence[Duel]) -> list[Duel]:
    by_case = defaultdict(list)
    for duel in duels:
        by_case[duel.case].append(duel)
    return [min(each, key=lambda duel: median(duel.ratios)) for each in by_case.values()]


def draw(duels: Sequence[Duel], title: str) -> Figure:
    contests = closest_contests(duels)
    # A forward pass alone is a mark on the row of both passes, or a full run would be too tall.
    rows = list(dict.fromkeys(map(_row, contests)))
    figure = Figure(figsize=(10, 1.6 + 0.22 * len(rows)), dpi=100, layout="constrained")
    axes = figure.subplots()
    peers: dict[int, str] = {}
    for duel in contests:
        row, ratios = rows.index(_row(duel)), duel.ratios
        colour = _AHEAD if median(ratios) >= 1 else _BEHIND
        is_forward = ", forward:" in duel.case
        axes.hlines(row, min(ratios), max(ratios), colour, alpha=0.3 if is_forward else 1)
        axes.plot(median(ratios), row, "o", color=colour, mfc="white" if is_forward else colour)
        peers.setdefault(row, duel.peer)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.secondary_yaxis("right").set_yticks(list(peers), list(peers.values()), fontsize=8)
    axes.set_ylim(len(rows) - 0.3, -0.7)
    axes.set_xlabel("Times faster than the fastest peer: median and range\nHollow: forward alone")
    axes.grid(alpha=0.25)
    figure.suptitle(title, fontsize=10)
    return figure


def _row(duel: Duel) -> str:
    return duel.case.replace(" + backward", "").replace(", forward", "")
