"""Checkpoints of whole tensors, which any number of ranks can load at any ZeRO stage.

One gets its name only when it is complete and on the disk.
"""

import json
import os
import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.errors import InputError, first_line, option
from minbert_fast.settings.default_recipe import RECIPES
from minbert_fast.storing import writing
from minbert_fast.training.engines.engine import Engine
from minbert_fast.training.engines.state import MOMENTS, Named, State
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.storage import tensor_files
from minbert_fast.training.storage.identity import Identity

FORMAT_VERSION = 4
_STATE, _CHECKSUMS = "state.json", "checksums.json"
_BYTES_PER_READ = 1 << 24


@dataclass
class Progress:
    """What a run has done so far. The data order and the dropout follow from `step` alone."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    dev_curve: list[dict[str, float]] = field(default_factory=list)
    best_step: int | None = None  # None while no weights are kept.
    curve_fingerprint: str = ""  # Of the dev examples on which that step is the best.

    @property
    def model_step(self) -> int:
        """The step whose weights the run would end with."""
        return self.step if self.best_step is None else self.best_step


@dataclass(frozen=True)
class Checkpoint:
    """Every rank makes the same calls, and only the first reads the folder."""

    folder: Path
    state: dict[str, Any]
    ranks: Ranks

    @property
    def progress(self) -> Progress:
        return _progress(self.state)

    def load_weights(self, model: nn.Module) -> None:
        """Before an engine is built on the model."""
        is_partial = self.state["version"] == 1  # It has only what an earlier stage trained.
        path, own = self._path("frozen" if is_partial else "weights"), model.state_dict()
        saved = tensor_files.outlines(path, self.ranks)
        for name in saved if is_partial else saved | own:
            if name not in saved or name not in own or saved[name].shape != own[name].shape:
                raise InputError(
                    f"cannot resume {self.folder}: the model's layers or sizes have changed since "
                    f"it was saved, such as {name}; put the first model back"
                )
        for name, tensor in tensor_files.read(path, self.ranks):
            own[name].copy_(tensor)

    def load_optimizer(self, engine: Engine) -> None:
        if self.state["version"] == 1:
            return engine.load_deepspeed_files(self.folder)
        for kind in MOMENTS:
            engine.state.fill(engine.state.moments(kind), self._tensors(kind))
        engine.set_counters(self.state["counters"])

    def best_weights(self, engine: Engine) -> list[Tensor]:
        engine.state.fill(best := engine.state.copy_of_weights(), self._tensors("best"))
        return best

    def _tensors(self, name: str) -> Named:
        return tensor_files.read(self._path(name), self.ranks)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


class Checkpoints:
    def __init__(self, run: Path, identity: Identity, keep: int, ranks: Ranks) -> None:
        self.folder, self.identity, self.keep, self.ranks = (
            run / "checkpoints",
            identity,
            keep,
            ranks,
        )
        self._partial = self.folder / "partial"

    def latest(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest that is whole, and notes. Refuses one of a run that differs from this one."""
        found, notes = self.ranks.on_first(self._find_latest)
        return found and replace(found, ranks=self.ranks), notes

    def _find_latest(self) -> tuple[Checkpoint | None, list[str]]:
        damaged: dict[Path, str] = {}
        for folder in map(self._path, reversed(self._steps())):
            try:
                checkpoint = Checkpoint(folder, _verified_state(folder), self.ranks)
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                damaged[folder] = f"{folder} is damaged ({first_line(error)})"
                continue
            return checkpoint, self._compare(checkpoint) + self._set_aside(damaged)
        if damaged:
            raise InputError(f"{'; '.join(damaged.values())}; no checkpoint is whole")
        return None, [f"{self.folder} has no complete checkpoint, so this starts from step 0"]

    def save(self, engine: Engine, progress: Progress, best: list[Tensor]) -> None:
        self._write(self._start)
        self._write_tensors("weights", engine.state, engine.state.weights(), engine.untrained())
        for kind in MOMENTS:
            self._write_tensors(kind, engine.state, engine.state.moments(kind), {})
        if progress.best_step is not None:
            self._write_tensors("best", engine.state, best, {})
        state = {
            "version": FORMAT_VERSION,
            "default_recipe": self.identity.default_recipe,
            "needs_deepspeed": self.identity.needs_deepspeed,
            "identity": self.identity.binding,
            "layout": self.identity.layout,
            "counters": engine.counters(),
            "progress": asdict(progress),
        }
        self._write(lambda: self._complete(state, progress.step))

    @property
    def way_on(self) -> str:
        """The end of a message, after a fault."""
        steps = self._steps()
        return f"; {option('resume', True)} goes on from step {steps[-1]}" if steps else ""

    def _compare(self, checkpoint: Checkpoint) -> list[str]:
        if difference := self.identity.difference(checkpoint.state["identity"]):
            raise InputError(
                f"cannot resume {checkpoint.folder}: {difference}; start it as before, with "
                f"{option('resume', True)} added"
            )
        if difference := self.identity.difference(checkpoint.state.get("layout", {})):
            return [f"As {difference}, the batches stay the same, but dropout and rounding differ"]
        return []

    def _set_aside(self, damaged: dict[Path, str]) -> list[str]:
        with writing(self.folder):
            for folder in damaged:
                shutil.rmtree(
                    aside := folder.with_name(f"damaged-{folder.name}"), ignore_errors=True
                )
                folder.rename(aside)
        return [f"{fault}, and is now damaged-{folder.name}" for folder, fault in damaged.items()]

    def _write(self, action: Callable[[], None]) -> None:
        def tidily() -> None:
            try:
                with writing(self.folder, self.way_on):
                    action()
            except InputError:
                shutil.rmtree(self._partial, ignore_errors=True)  # It may be what fills the disk.
                raise

        self.ranks.on_first(tidily)

    def _start(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir()

    def _write_tensors(
        self, name: str, state: State, shards: list[Tensor], others: dict[str, Tensor]
    ) -> None:
        outlines = others | {
            key: torch.empty(piece.shape, dtype=torch.float32, device="meta")
            for key, piece in state.pieces.items()
        }
        tensors = chain(others.items(), state.whole(shards))

        def write() -> None:
            try:
                checked = _finite(tensors, self.way_on)
                tensor_files.write(self._partial / f"{name}.safetensors", outlines, checked)
            finally:
                deque(tensors, maxlen=0)  # Even after a fault, as the other ranks send the rest.

        if not self.ranks.is_first:
            deque(tensors, maxlen=0)
        self._write(write)

    def _complete(self, state: dict[str, Any], step: int) -> None:
        (self._partial / _STATE).write_text(json.dumps(state))
        checksums = {path.name: _checksum(path) for path in self._partial.iterdir()}
        (self._partial / _CHECKSUMS).write_text(json.dumps(checksums))
        for path in (*self._partial.iterdir(), self._partial):
            _flush(path)
        self._partial.rename(self._path(step))
        _flush(self.folder)
        for old in self._steps()[: -self.keep]:
            # Renamed first, so that a half-removed one is never taken for a checkpoint.
            shutil.rmtree(self._path(old).rename(self._partial))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)


@dataclass(frozen=True)
class Beginning:
    """How a run that is resumed began, as far as that must be known before its config."""

    default_recipe: int | None = None
    precision: str | None = None
    # Earlier releases had no other engine. Their runs keep it, and so end as they would have.
    needs_deepspeed: bool = False

    @property
    def is_new(self) -> bool:
        return self.default_recipe is None

    @classmethod
    def of(cls, run: Path | None, ranks: Ranks) -> "Beginning":
        """As the first rank finds it. `run` is None for a new run."""
        return cls() if run is None else ranks.on_first(lambda: cls._read(run))

    @classmethod
    def _read(cls, run: Path) -> "Beginning":
        for path in run.glob(f"checkpoints/step-*/{_STATE}"):
            # `latest` reports damage.
            with suppress(OSError, ValueError, AttributeError, KeyError):
                state = json.loads(path.read_bytes())
                if (recipe := state.get("default_recipe", 1)) in [*RECIPES]:
                    return cls(
                        recipe,
                        state["identity"].get("the precision"),
                        state.get("needs_deepspeed", True),
                    )
        return cls()


def _progress(state: dict[str, Any]) -> Progress:
    progress = Progress(**state["progress"])
    if state["version"] < 4:  # The start was no candidate, and 0 stood for none.
        progress.best_step = progress.best_step or None
    return progress


def _finite(tensors: Named, advice: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        require_finite({name: tensor}, advice)
        yield name, tensor


def require_finite(tensors: Mapping[str, Tensor], advice: str) -> None:
    for name, tensor in tensors.items():
        # The extremes show a NaN too, and take no memory.
        if not (tensor.min().isfinite() and tensor.max().isfinite()):
            raise InputError(f"{name} is no longer finite, so nothing was saved{advice}")


def _verified_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / _STATE).read_bytes())
    if state["version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format {state['version']}; upgrade minbert_fast")
    if state["version"] > 1:
        checksums = json.loads((folder / _CHECKSUMS).read_bytes())
        kinds = ["weights", *MOMENTS]
        if _progress(state).best_step is not None:
            kinds.append("best")
        for name in (_STATE, *(f"{kind}.safetensors" for kind in kinds)):
            if _checksum(folder / name) != checksums[name]:
                raise ValueError(f"{name} has changed since it was saved")
    return state


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BYTES_PER_READ):
            total = zlib.crc32(block, total)
    return total


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
