"""`Engine`: what takes a stage's steps, and the `Setup` that starts one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.engines.state import State
from minbert_fast.training.ranks import Ranks

# What the products give.
PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.bfloat16,
}
HALF_PRECISIONS = ("bf16", "fp16")
# fp16's loss scale starts at 2 to this power. BERT's first gradients overflow at the usual 16.
FIRST_SCALE_POWER = 10
Computation = Callable[[MultitaskModel], Tensor]


@dataclass(frozen=True)
class Terms:
    """What an engine must know of a stage."""

    trainable: list[str]
    steps: range
    batch_size: int
    lr: float
    warmup: float = 0.0
    layer_lr_decay: float = 1.0
    weight_decay: float = 0.0
    proximal_radius: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


class Share(Protocol):
    """A micro-batch's share of a step's loss."""

    def loss(self, model: MultitaskModel) -> Tensor: ...

    def fixed_loss(self, model: MultitaskModel) -> Fixed | None: ...


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float

    @property
    def applied(self) -> bool:
        """False when a non-finite gradient left the weights as they were."""
        return math.isfinite(self.grad_norm)


class Engine(ABC):
    """Every rank makes the same calls. The model that it starts on is its own until `hand_back`."""

    state: State

    @abstractmethod
    def step(self, shares: Sequence[Share], modules: set[str], lr: float) -> StepResult:
        """One optimizer step. `shares` are this rank's, and `modules` the parts of the model that
        they use."""

    @abstractmethod
    def infer(self, computation: Computation) -> Tensor:
        """Without dropout or gradients."""

    def between_steps(self) -> AbstractContextManager[None]:
        """For many calls of `infer`, with no change to the weights."""
        return nullcontext()

    @abstractmethod
    def log(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def untrained(self) -> dict[str, Tensor]:
        """The rest of the model's state dict: its frozen weights and its buffers."""

    def set_weights(self, shards: Sequence[Tensor]) -> None:
        """From copies of `state.weights()`."""
        for own, given in zip(self.state.weights(), shards, strict=True):
            own.copy_(given)

    @abstractmethod
    def counters(self) -> dict[str, Any]:
        """What a checkpoint needs besides tensors."""

    @abstractmethod
    def set_counters(self, counters: dict[str, Any]) -> None: ...

    def load_deepspeed_files(self, folder: Path) -> None:
        """Those of a checkpoint of format 1, for which `configure` chooses DeepSpeed."""
        raise NotImplementedError

    @abstractmethod
    def hand_back(self) -> None:
        """Ends the training, and leaves the model whole and up to date, in fp32 on the host."""

    @abstractmethod
    def close(self) -> None:
        """Frees all that it holds. It waits for no rank."""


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

    @property
    def offloads_optimizer(self) -> bool:
        return False

    @abstractmethod
    def __str__(self) -> str:
        """For a run's first line."""

    @abstractmethod
    def start(self, model: MultitaskModel, terms: Terms, ranks: Ranks) -> Engine:
        """`model` is in fp32, on the host."""

    def in_precision(self, device: torch.device) -> torch.autocast:
        dtype = PRECISIONS[self.precision] if self.autocast else None
        return torch.autocast(device.type, dtype, enabled=self.autocast)
