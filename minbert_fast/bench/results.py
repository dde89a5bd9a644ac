"""A benchmark run's figures, as tables and as files."""

import json
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from minbert_fast.bench.case import Setup
from minbert_fast.bench.duel import Duel, Side
from minbert_fast.errors import InputError
from minbert_fast.ops import backend
from minbert_fast.storing import as_json, staged

FORMAT_VERSION = 1
STOPPED = "the run was stopped"
_PACKAGES = (
    *("minbert-fast", "torch", "triton", "transformers", "deepspeed"),
    *("apex", "flash-attn", "liger-kernel"),
)
_SHARED_COLUMNS = ("Ours is faster by (range)", "Share of ceiling", "Compile and warm-up, s")


class Results:
    def __init__(self, setup: Setup, folder: Path | None, goes_on: bool = False) -> None:
        self.setup = setup
        self.folder = folder or Path("runs", datetime.now().strftime("bench-%Y%m%d-%H%M%S"))
        self.duels: list[Duel] = []
        self.missing: dict[str, str] = {}  # With the reason.
        self.failed_cases = 0
        self._hardware: dict[str, Any] = {
            "processor": _processor(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name() if setup.device.type == "cuda" else None,
            "kernels": "{} ({})".format(*backend.choose(setup.device, setup.dtype)),
            "precision": "bf16" if setup.dtype == torch.bfloat16 else "fp32",
            "products": [str(unit) for unit in map(setup.own_unit, (False, True)) if unit],
        }
        self._versions = {"python": platform.python_version()} | {
            name: found.version for name in _PACKAGES for found in distributions(name=name)
        }
        if (path := self.folder / "bench.json").exists():
            if not goes_on:
                raise InputError(f"{self.folder} already holds a bench.json; choose another folder")
            self._load(json.loads(path.read_bytes()))

    def _load(self, content: dict[str, Any]) -> None:
        if (content["size"], content["hardware"]["gpu"]) != (
            self.setup.size,
            self._hardware["gpu"],
        ):
            raise InputError(
                f"{self.folder} holds another card's or size's figures; choose another folder"
            )
        for fields in content["comparisons"]:
            del fields["ratios"]
            self.duels.append(Duel(**fields | {x: Side(**fields[x]) for x in ("ours", "theirs")}))
        self.missing = {name: why for name, why in content["missing"].items() if why != STOPPED}

    def save(self) -> None:
        content = {
            "version": FORMAT_VERSION,
            "size": self.setup.size,
            "hardware": self._hardware,
            "versions": self._versions,
            "comparisons": [asdict(duel) | {"ratios": duel.ratios} for duel in self.duels],
            "missing": self.missing,
        }
        with staged(self.folder / "bench.json") as path:
            path.write_text(as_json(content, indent=1))

    def draw(self) -> None:
        if find_spec("matplotlib") is None:
            self.missing["bench.png"] = "not installed: matplotlib"
        elif self.duels:
            from minbert_fast.bench import plot

            plot.draw(self.duels, self._machine()).savefig(self.folder / "bench.png")

    def tables(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self._versions.items())
        step_columns = ("Tokens a second", *_SHARED_COLUMNS, "Peak GiB", "Activations, GiB")
        parts = [
            f"{self._machine()}\n{versions}\nEach pair is ours / the peer's. Medians.",
            _table(step_columns, [duel for duel in self.duels if duel.tokens]),
            _table(("ms", *_SHARED_COLUMNS), [duel for duel in self.duels if not duel.tokens]),
            "\n".join(f"Missing: {name}: {reason}" for name, reason in self.missing.items()),
        ]
        return "\n\n".join(filter(None, parts))

    def _machine(self) -> str:
        hardware = self._hardware
        device = hardware["gpu"] or f"{hardware['processor']}, {hardware['threads']} threads"
        model = (
            "a toy model, whose figures mean nothing" if self.setup.size == "tiny" else "bert-base"
        )
        kernels = ", ".join([hardware["kernels"], *hardware["products"]])
        return f"{device}; kernels: {kernels}; {hardware['precision']}; {model}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def _table(columns: Sequence[str], duels: Sequence[Duel]) -> str:
    if not duels:
        return ""
    rows = [["Case", "Peer", *columns], *(list(_cells(duel)) for duel in duels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(duel: Duel) -> Iterable[str]:
    sides, ratios = (duel.ours, duel.theirs), duel.ratios
    yield from (duel.case, duel.peer)
    yield " / ".join(_speed(duel, side) for side in sides)
    yield f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    shares = (f"{duel.share_of_ceiling(side):.0%}" for side in sides)
    yield f"{' / '.join(shares)} of {duel.bound}" if duel.bound else ""
    yield " / ".join(f"{side.warm_up_seconds:.1f}" for side in sides)
    if duel.tokens:
        yield " / ".join(f"{side.peak_gib:.2f}" for side in sides)
        kept = " / ".join(f"{side.activation_gib:.2f}" for side in sides)
        yield kept if duel.ours.activation_gib else ""


def _speed(duel: Duel, side: Side) -> str:
    seconds = median(side.seconds)
    return f"{duel.tokens / seconds:.0f}" if duel.tokens else f"{1000 * seconds:.3f}"
