"""The `minbert` section of a config. docs/settings.md lists these keys for users."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.sampling import SAMPLERS
from minbert_fast.errors import option
from minbert_fast.kinds.kind import Task
from minbert_fast.settings.fields import Count, Fraction, NonNegative, Positive, Section, key_of
from minbert_fast.settings.task import RANKING_NEEDS, TaskName, TaskSettings


class Recipe(Section):
    """What a stage may set for itself. Where it does not, the run's value holds."""

    epochs: Positive = 1.0
    """An epoch is as many steps as one pass over the stage's data takes."""
    lr: NonNegative = 5e-5
    layer_lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's rate, as a fraction of the rate of the one above. The heads take `lr`."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1
    """As a fraction of the stage's steps."""
    lr_decay: Literal["linear", "cosine", "none"] = "linear"
    weight_decay: NonNegative = 0.01
    """Decoupled. Biases and LayerNorm have none."""
    proximal_radius: Positive | None = None
    """Scales each whole update down to at most this norm."""
    sampling: Annotated[str, key_of(SAMPLERS)] = "annealed"
    trainable: Annotated[list[str], Field(min_length=1)] = Field(default=["*"])
    """Patterns of parameter names. ["heads.*"] freezes the encoder."""


class Stage(Recipe):
    objective: Literal["tasks", "ranking", "mlm"] = "tasks"
    tasks: list[TaskName] | None = None
    """By default all that suit the objective; for mlm with text_files, none."""
    text_files: list[str] = Field(default=[])
    """For mlm: plain text, one passage a line."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15


class Reported(Section):
    """Published dev scores, which the run's page shows beside its own."""

    source: str
    sst: float
    quora: float
    sts: float


class Settings(Recipe):
    version: Literal[1] = 1
    recipe: Literal["fixed", "auto"] = "fixed"
    """With auto, the data and the model decide some of what is left out, in place of defaults."""
    model: str = "google-bert/bert-base-uncased"
    trust_remote_code: bool = False
    """Runs the Python code that comes with the model, if it has any."""
    layers: Count | None = None
    """Keeps only the model's first layers."""
    data: str | None = None
    """By default the bundled sample."""
    seed: Annotated[int, Field(ge=0)] = 0
    dropout: Fraction | None = None
    """Sets every rate at once. By default the model's own."""
    head_dropout: Fraction | None = None
    """In the tasks' heads alone, where it overrides dropout."""
    max_length: Annotated[int, Field(ge=5)] | None = None
    """In tokens. By default the model's limit."""
    max_steps: Count | None = None
    """Shared among the stages in proportion to their lengths."""
    max_tokens: Count | None = None
    """Sets the number of steps, as max_steps does. With both, the shorter run holds."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    """Any but auto overrides DeepSpeed's bf16.enabled and fp16.enabled."""
    optimizer: Literal["fused", "torch", "apex"] = "fused"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    activation_checkpointing: bool = False
    graph_replay: bool | None = None
    """By default on a GPU, for batches that are small enough to gain."""
    checkpoint_every: Annotated[int, Field(ge=0)] = 500
    """In steps, and after the last. 0 saves none."""
    keep_checkpoints: Count = 2
    eval_every: Annotated[int, Field(ge=0)] | None = None
    """Steps between points of the dev curves. By default an eighth of the run, and at least 50."""
    curve_examples: Count = 300
    """Dev examples of each task behind such a point. The final scores use all."""
    keep_best: bool = False
    """Ends with the weights of the last stage's best such point, and not of its last step."""
    patience: Count | None = None
    """Stops after this many points in a row that are no better. Implies keep_best."""
    metric: str | None = None
    """The score that counts, for each task that has such a score and names none of its own."""
    fit_heads: bool = False
    """Starts each new head from a fit on the frozen encoder's vectors."""
    refit: bool = False
    """After the scoring, also learns the rows that were set aside as dev."""
    tasks: dict[TaskName, TaskSettings | None] = Field(default={})
    """null leaves a built-in task out."""
    stages: Annotated[list[Stage], Field(min_length=1)] = Field(default=[Stage()])
    reported: Reported | None = None

    @property
    def active_tasks(self) -> dict[str, TaskSettings]:
        implied = {} if self._has_only_own_files else dict.fromkeys(BUILT_IN, TaskSettings())
        return {name: task for name, task in (implied | self.tasks).items() if task is not None}

    def resolved_stages(self, tasks: Mapping[str, Task] = BUILT_IN) -> list[Stage]:
        """The stages, with everything that they leave to the run filled in."""
        stages = []
        for stage in self.stages:
            inherited = Recipe.model_fields.keys() - stage.model_fields_set
            filled: dict[str, Any] = {name: getattr(self, name) for name in inherited}
            if stage.tasks is None:
                filled["tasks"] = [
                    name
                    for name in self.active_tasks
                    if not stage.text_files
                    and (stage.objective != "ranking" or tasks[name].can_rank)
                ]
            stages.append(stage.model_copy(update=filled))
        return stages

    def problem(self, tasks: Mapping[str, Task]) -> str | None:
        """Why the parts do not go together, if they do not."""
        for name, chosen in self.active_tasks.items():
            if problem := chosen.problem(tasks[name]):
                return f"tasks.{name}: {problem}"
        for index, stage in enumerate(self.resolved_stages(tasks)):
            if problem := self._stage_problem(stage, tasks):
                return f"stages.{index}: {problem}"
        return None

    @property
    def _has_only_own_files(self) -> bool:
        """Then the bundled sample stays out of the run."""
        return self.data is None and any(task and task.train for task in self.tasks.values())

    @model_validator(mode="after")
    def _check_patience(self) -> Self:
        if self.patience and self.eval_every == 0:
            raise ValueError("patience counts points of the dev curve, and eval_every is 0")
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not self.active_tasks:
            raise ValueError("every task is null; keep at least one")
        for name, task in self.active_tasks.items():
            if name not in BUILT_IN and not task.train:
                known = ", ".join(BUILT_IN)
                raise ValueError(
                    f'"{name}" is not one of {known}, so it needs {option("train")}, or '
                    f"tasks.{name}.train"
                )
            if f"{name}_loss" in self.active_tasks:
                raise ValueError(f"{name}_loss names a curve of {name}; choose another task name")
            if self._has_only_own_files and not task.train:
                raise ValueError(
                    f"tasks.{name} has no train file; give one, or {option('data')}, or null"
                )
            if name in BUILT_IN and (task.kind or task.classes or task.range):
                raise ValueError(f"tasks.{name} has fixed labels; give your task another name")
        # A user's task is known only once its file is read.
        if self.active_tasks.keys() <= BUILT_IN.keys() and (problem := self.problem(BUILT_IN)):
            raise ValueError(problem)
        return self

    def _stage_problem(self, stage: Stage, tasks: Mapping[str, Task]) -> str | None:
        names = stage.tasks or []
        if stage.text_files and stage.objective != "mlm":
            return 'text_files needs "objective": "mlm"'
        if not names and not stage.text_files:
            return "it has no task to train"
        for name in names:
            if name not in self.active_tasks:
                return f"it names {name}, and the run's tasks are {', '.join(self.active_tasks)}"
            if names.count(name) > 1:
                return f"it names {name} twice; tasks.{name}.sampling_weight gives it more steps"
            if stage.objective == "ranking" and not tasks[name].can_rank:
                return f"{RANKING_NEEDS}, and {name} has none"
        return None
