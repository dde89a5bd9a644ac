"""What a user asks of a run, whether by the command's flags or by the keywords of `train`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minbert_fast.data.sources.memory import InMemory
from minbert_fast.errors import option
from minbert_fast.settings.loading import Config, as_setting, load_config
from minbert_fast.training.job import Job, prepared
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.storage.checkpoints import Beginning


@dataclass(frozen=True)
class Request:
    """None leaves a setting to the config."""

    train: str | None = None
    dev: str | None = None
    text: Sequence[str] | None = None
    label: str | Sequence[str] | None = None
    kind: str | None = None
    task: str = "task"
    no_header: bool = False
    encoding: str | None = None
    ignore_label: Sequence[str] | None = None
    data: str | None = None
    model: str | None = None
    trust_remote_code: bool = False
    output: Path | None = None
    epochs: float | None = None
    lr: float | None = None
    batch_size: int | None = None
    max_steps: int | None = None
    metric: str | None = None
    precision: str | None = None
    resume: bool = False
    config: Path | Mapping[str, Any] | None = None
    assignments: Sequence[str] = ()
    tables: Mapping[str, InMemory] = field(default_factory=dict)  # By what `train` or `dev` says.

    @contextmanager
    def prepared(self) -> Iterator[Job]:
        ranks = Ranks.from_environment()
        with ranks.connected():
            config = self._load_config(ranks)
            with prepared(config, self.output, self.resume, ranks, self.tables) as job:
                job.corpus.notes.extend(self._overruled(config))
                yield job

    def _load_config(self, ranks: Ranks) -> Config:
        assignments = list(self.assignments)
        if self.batch_size is not None:
            assignments.append(f"train_batch_size={as_setting(self.batch_size)}")
        began = Beginning.of(self.output if self.resume else None, ranks)
        reading = self._some("encoding", "ignore_label") | {"no_header": self.no_header or None}
        flags = self._some("data", "model", "epochs", "lr", "max_steps", "metric", "precision")
        return load_config(
            self.config,
            assignments,
            flags=flags | {"trust_remote_code": self.trust_remote_code or None},
            ranks=ranks.count,
            task_flags=(self.task, self._some("train", "dev", "text", "label", "kind")),
            default_recipe=began.default_recipe,
            reading_flags=reading,
        )

    def _some(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _overruled(self, config: Config) -> Iterator[str]:
        """Notes on options that another setting takes the place of."""
        settings = config.settings
        for name in ("epochs", "lr"):
            for number, stage in enumerate(settings.stages, 1):
                if getattr(self, name) is not None and name in stage.model_fields_set:
                    yield f"{option(name)} has no effect on stage {number}, which sets its own"
        if self.epochs is not None and (settings.max_steps or settings.max_tokens):
            limit = "max_steps" if settings.max_steps else "max_tokens"
            yield f"{option('epochs')} has no effect, as {limit} sets the run's length"
        schedule = config.deepspeed.get("scheduler")
        if (
            self.lr is not None
            and schedule
            and schedule.get("params", {}).get("warmup_max_lr") != "auto"
        ):
            yield f"the config's scheduler sets the rate, which may differ from {option('lr')}"
