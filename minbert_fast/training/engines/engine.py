"""`Engine`: what takes a stage's steps, and the `Setup` that starts one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.settings.schema import Settings
from minbert_fast.training.plan import StagePlan
from minbert_fast.training.ranks import Ranks

# What the products give.
PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.bfloat16,
}
HALF_PRECISIONS = ("bf16", "fp16")
MOMENTS = ("exp_avg", "exp_avg_sq")
Computation = Callable[[MultitaskModel], Tensor]


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float
    applied: bool  # False when a non-finite gradient left the weights as they were.


class Engine(ABC):
    """Every rank makes the same calls.

    Tensors go in and out whole, in fp32 and by parameter name, so that any engine can resume from
    any other's checkpoint.
    """

    @abstractmethod
    def step(self, shares: Sequence[Computation], modules: set[str], lr: float) -> StepResult:
        """One optimizer step. `shares` are this rank's micro-batches' shares of the loss, and
        `modules` the parts of the model that they use."""

    @abstractmethod
    def infer(self, computation: Computation) -> Tensor:
        """Without dropout or gradients."""

    @abstractmethod
    def log(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Of the trainable parameters. Copy what you keep."""

    @abstractmethod
    def set_weights(self, values: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def moments(self, kind: str) -> dict[str, Tensor]:
        """On the first rank; the others get none."""

    @abstractmethod
    def set_moments(self, kind: str, values: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def counters(self) -> dict[str, Any]:
        """What a checkpoint needs besides tensors."""

    @abstractmethod
    def set_counters(self, counters: dict[str, Any]) -> None: ...

    def load_deepspeed_files(self, folder: Path) -> None:
        """Those of a checkpoint of format 1, for which `configure` chooses DeepSpeed."""
        raise NotImplementedError

    @abstractmethod
    def gathered(self) -> MultitaskModel:
        """The model that it was started on, brought up to date."""

    @abstractmethod
    def close(self) -> None:
        """Frees all that it holds, and leaves that model on the host. It waits for no rank."""


@dataclass(frozen=True)
class Setup(ABC):
    """A config, completed for this machine."""

    precision: str
    autocast: bool  # For 16 bits: whether the weights stay in fp32, and only the products do not.
    max_grad_norm: float
    optimizer_class: Any

    name: ClassVar[str]

    @property
    def zero_stage(self) -> int:
        return 0

    @abstractmethod
    def __str__(self) -> str:
        """For a run's first line."""

    @abstractmethod
    def start(
        self, model: MultitaskModel, plan: StagePlan, settings: Settings, ranks: Ranks
    ) -> Engine:
        """`model` is in fp32, on the host."""

    def in_precision(self, device: torch.device) -> torch.autocast:
        dtype = PRECISIONS[self.precision] if self.autocast else None
        return torch.autocast(device.type, dtype, enabled=self.autocast)
