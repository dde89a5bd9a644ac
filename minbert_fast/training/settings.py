"""The `minbert` section of a config. docs/settings.md lists these keys for users."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from minbert_fast.data.sampling import SAMPLERS
from minbert_fast.tasks.builtin import TASKS, Task
from minbert_fast.tasks.heads import HEADS
from minbert_fast.tasks.losses import LOSSES
from minbert_fast.tasks.model import HeadSpec
from minbert_fast.tasks.pooling import POOLINGS


def _key_of(table: dict[str, Any]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f'"{name}" is not one of {", ".join(table)}')
        return name

    return AfterValidator(check)


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
TaskName = Annotated[str, _key_of(TASKS)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TaskSettings(_Section):
    head: Annotated[str, _key_of(HEADS)] | None = None
    """By default the task's own: linear for one text, cross-encoder for a pair."""
    pooling: Annotated[str, _key_of(POOLINGS)] | None = None
    """By default mean for a bi-encoder head, and cls for the others."""
    hidden_layers: Annotated[int, Field(ge=0)] = 0
    hidden_size: Count | None = None
    """By default the encoder's width."""
    loss: Annotated[str, _key_of(LOSSES)] | None = None
    ordinal_exponent: Positive = 1.5
    ranking_weight: NonNegative = 0.0
    """Adds the ranking loss on the batch's positive pairs."""
    ranking_scale: Positive = 20.0
    loss_weight: Positive = 1.0
    sampling_weight: Positive = 1.0
    """Multiplies the task's share of the steps."""
    oversample: bool = False
    """Takes equally from every class."""
    max_train_examples: Count | None = None
    max_dev_examples: Count | None = None

    def head_spec(self, task: Task, width: int) -> HeadSpec:
        head = self.head or task.default_head
        return HeadSpec(
            head=head,
            pooling=self.pooling or ("mean" if HEADS[head].separate else "cls"),
            loss=self.loss or task.default_loss,
            hidden=(self.hidden_size or width,) * self.hidden_layers,
            ordinal_exponent=self.ordinal_exponent,
        )

    def problem(self, task: Task) -> str | None:
        """Why these parts do not go together for this task, if they do not."""
        spec = self.head_spec(task, width=1)
        head, loss = HEADS[spec.head], spec.build_loss(task.name)
        if head.texts != len(task.text_columns):
            return f"the {spec.head} head takes {head.texts} text(s), not {len(task.text_columns)}"
        if not loss.fits():
            return f"the {spec.loss} loss cannot serve a label that is {task.labels}"
        if not head.has_layers and loss.outputs > 1:
            return (
                f"the {spec.head} head gives one number, and {spec.loss} needs one for each class"
            )
        if not head.has_layers and self.hidden_layers:
            return f"the {spec.head} head has no layers, so it takes no hidden_layers"
        if self.ranking_weight and not can_rank(task):
            return "the ranking loss needs pairs that are labelled 0 or 1"
        if self.oversample and not task.labels.are_classes:
            return "oversample needs classes, and this task has scores"
        return None


def can_rank(task: Task) -> bool:
    return len(task.text_columns) == 2 and task.labels.classes == 2


class Recipe(_Section):
    """What a stage may set for itself. Where it does not, the run's value holds."""

    epochs: Positive = 1.0
    """An epoch is as many steps as one pass over the stage's data takes."""
    lr: Positive = 5e-5
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1
    """As a fraction of the stage's steps."""
    lr_decay: Literal["linear", "cosine", "none"] = "linear"
    weight_decay: NonNegative = 0.01
    """Decoupled. Biases and LayerNorm have none."""
    proximal_radius: Positive | None = None
    """Scales each whole update down to at most this norm."""
    sampling: Annotated[str, _key_of(SAMPLERS)] = "annealed"
    trainable: Annotated[list[str], Field(min_length=1)] = ["*"]
    """Patterns of parameter names. ["heads.*"] freezes the encoder."""


class Stage(Recipe):
    objective: Literal["tasks", "ranking", "mlm"] = "tasks"
    tasks: list[TaskName] | None = None
    """By default all that suit the objective; for mlm with text_files, none."""
    text_files: list[str] = []
    """For mlm: plain text, one passage a line."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15


class Reported(_Section):
    """Published dev scores, which the run's page shows beside its own."""

    source: str
    sst: float
    quora: float
    sts: float


class Settings(Recipe):
    version: Literal[1] = 1
    model: str = "google-bert/bert-base-uncased"
    data: str | None = None
    """By default the bundled sample."""
    seed: Annotated[int, Field(ge=0)] = 0
    dropout: Fraction | None = None
    """Sets every rate at once. By default the model's own."""
    max_length: Annotated[int, Field(ge=5)] | None = None
    """In tokens. By default the model's limit."""
    max_steps: Count | None = None
    """Shared among the stages in proportion to their lengths."""
    optimizer: Literal["fused", "torch", "apex"] = "fused"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    activation_checkpointing: bool = False
    graph_replay: bool = False
    checkpoint_every: Annotated[int, Field(ge=0)] = 500
    """In steps, and after the last. 0 saves none."""
    keep_checkpoints: Count = 2
    eval_every: Annotated[int, Field(ge=0)] | None = None
    """Steps between points of the dev curves. By default an eighth of the run, and at least 50."""
    curve_examples: Count = 300
    """Dev examples of each task behind such a point. The final scores use all."""
    tasks: dict[TaskName, TaskSettings | None] = {}
    """null leaves a task out."""
    stages: Annotated[list[Stage], Field(min_length=1)] = [Stage()]
    reported: Reported | None = None

    @property
    def active_tasks(self) -> dict[str, TaskSettings]:
        chosen = {name: self.tasks.get(name, TaskSettings()) for name in TASKS}
        return {name: task for name, task in chosen.items() if task is not None}

    def resolved_stages(self) -> list[Stage]:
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
                    and (stage.objective != "ranking" or can_rank(TASKS[name]))
                ]
            stages.append(stage.model_copy(update=filled))
        return stages

    @model_validator(mode="after")
    def _check_parts_fit(self) -> Self:
        if not self.active_tasks:
            raise ValueError("every task is null; keep at least one")
        for name, task in self.active_tasks.items():
            if problem := task.problem(TASKS[name]):
                raise ValueError(f"tasks.{name}: {problem}")
        for index, stage in enumerate(self.resolved_stages()):
            if problem := self._stage_problem(stage):
                raise ValueError(f"stages.{index}: {problem}")
        return self

    def _stage_problem(self, stage: Stage) -> str | None:
        names = stage.tasks or []
        if stage.text_files and stage.objective != "mlm":
            return 'text_files needs "objective": "mlm"'
        if not names and not stage.text_files:
            return "it has no task to train"
        for name in names:
            if name not in self.active_tasks:
                return f"it names {name}, which tasks.{name} leaves out"
            if names.count(name) > 1:
                return f"it names {name} twice; tasks.{name}.sampling_weight gives it more steps"
            if stage.objective == "ranking" and not can_rank(TASKS[name]):
                return f"the ranking loss needs pairs that are labelled 0 or 1, and {name} has none"
        return None
