"""A run's folder and its checkpoints. A checkpoint gets its name only when it is complete."""

import json
import re
import shutil
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from minbert_fast.errors import InputError, first_line
from minbert_fast.training.config import Config
from minbert_fast.training.engine import Engine
from minbert_fast.training.ranks import Ranks

FORMAT_VERSION = 1
_STATE, _FROZEN = "state.json", "frozen.safetensors"
# A resumed run may change these, since no weight depends on them. Data is compared by content.
_FREE_SETTINGS = {
    *("data", "checkpoint_every", "keep_checkpoints", "eval_every", "curve_examples", "reported"),
    *("activation_checkpointing", "graph_replay", "stages", "tasks"),
}
_BINDING_KEYS = (
    "train_batch_size",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "scheduler",
)


@dataclass
class Progress:
    """What a run has done so far. The data order and the dropout follow from `step` alone."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    dev_curve: list[dict[str, float]] = field(default_factory=list)


def new_run_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    names = (Path("runs", f"{stamp}-{n}" if n else stamp) for n in count())
    return next(folder for folder in names if not folder.exists())


def check_output(folder: Path, resume: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --output takes a folder")
    if folder.exists() and any(folder.iterdir()):
        if not resume:
            raise InputError(
                f"{folder} is not empty; add --resume to go on, or choose another --output"
            )
        if not (folder / "checkpoints").is_dir():
            raise InputError(f"{folder} is not a run's folder, so there is nothing to resume")


def identity(config: Config, fingerprints: dict[str, str], **engine: Any) -> dict[str, Any]:
    """Everything that decides a run's weights, by the names that users know."""
    settings = config.settings
    own = settings.model_dump(mode="json", exclude=_FREE_SETTINGS)
    own["tasks"] = {
        name: task.model_dump(mode="json", exclude={"max_dev_examples"})
        for name, task in settings.active_tasks.items()
    }
    own["stages"] = dict(enumerate(s.model_dump(mode="json") for s in settings.resolved_stages()))
    binding = {key: config.deepspeed.get(key) for key in _BINDING_KEYS}
    data = {f"the training data of {name}": digest for name, digest in fingerprints.items()}
    return _flattened({**engine, **binding, "minbert": own}) | data


def _flattened(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


class Checkpoints:
    def __init__(self, run: Path, run_identity: dict[str, Any], keep: int, ranks: Ranks) -> None:
        self.folder, self.identity = run / "checkpoints", run_identity
        self.keep, self.ranks = keep, ranks

    def latest(self) -> Progress | None:
        """Refuses a checkpoint of a run that differs from this one."""
        if not (steps := self._steps()):
            return None
        folder = self._path(steps[-1])
        try:
            state = json.loads((folder / _STATE).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(folder, error) from None
        if state["version"] > FORMAT_VERSION:
            raise InputError(f"{folder} has format {state['version']}; upgrade minbert_fast")
        # The saved keys decide, so a setting that a later release adds does not bar a resume.
        for key, saved in state["identity"].items():
            if (now := self.identity.get(key)) != saved:
                raise InputError(
                    f"cannot resume {folder}: {key} was {json.dumps(saved)}, and is now "
                    f"{json.dumps(now)}; repeat the first command with --resume added"
                )
        return Progress(**state["progress"])

    def save(self, engine: Engine, progress: Progress, frozen: dict[str, Tensor]) -> None:
        """`frozen` are weights that an earlier stage trained and this one does not."""
        partial = self.folder / "partial"
        if self.ranks.is_first:
            shutil.rmtree(partial, ignore_errors=True)
        self.ranks.wait_for_all()
        engine.save(partial)
        if self.ranks.is_first:
            save_file(frozen, partial / _FROZEN)
            state = {"version": FORMAT_VERSION, "identity": self.identity}
            (partial / _STATE).write_text(json.dumps(state | {"progress": asdict(progress)}))
            partial.rename(self._path(progress.step))
            for step in self._steps()[: -self.keep]:
                shutil.rmtree(self._path(step).rename(partial))
        self.ranks.wait_for_all()

    def load_frozen(self, step: int) -> dict[str, Tensor]:
        return load_file(self._path(step) / _FROZEN)

    def load(self, engine: Engine, step: int) -> None:
        try:
            engine.load(self._path(step))
        except (OSError, RuntimeError, EOFError) as error:
            raise self._damaged(self._path(step), error) from None

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    @staticmethod
    def _damaged(folder: Path, error: Exception) -> InputError:
        return InputError(
            f"{folder} does not load ({first_line(error)}); remove it to resume from the one before"
        )
