"""The engine for one process. It trains the model in place, and never imports DeepSpeed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minbert_fast.encoder import graphs
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.ops import gradient_norms
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.engine import (
    FIRST_SCALE_POWER,
    Computation,
    Engine,
    Setup,
    Share,
    StepResult,
    Terms,
)
from minbert_fast.training.engines.replay import Replayer
from minbert_fast.training.engines.state import State
from minbert_fast.training.ranks import Ranks

_STEPS_TO_DOUBLE = 1000


@dataclass(frozen=True)
class PlainSetup(Setup):
    tensorboard: Path | None

    name = "plain"

    def __str__(self) -> str:
        return "the plain engine"

    def start(self, model: MultitaskModel, terms: Terms, ranks: Ranks) -> Engine:
        return PlainEngine(model, terms, self, ranks.device)


@dataclass
class _LossScale:
    """Keeps fp16's small gradients from vanishing. Checkpoints hold it under DeepSpeed's names."""

    cur_scale: float = 2.0**FIRST_SCALE_POWER
    cur_iter: int = 0
    last_overflow_iter: int = -1

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.cur_scale, self.last_overflow_iter = max(self.cur_scale / 2, 1.0), self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % _STEPS_TO_DOUBLE == 0:
            self.cur_scale *= 2
        self.cur_iter += 1


class PlainEngine(Engine):
    def __init__(
        self, model: MultitaskModel, terms: Terms, setup: PlainSetup, device: torch.device
    ) -> None:
        for param in model.parameters():
            # Loaded weights may be mapped from their file, which could change during the run.
            param.data = param.data.to(device, copy=True)
        self._model, self._setup, self._device = model.to(device).train(), setup, device
        self._radius = terms.proximal_radius
        self._trainable, self._optimizer = optimizing.start_optimizer(model, terms, setup)
        self.state = State.unshared(self._optimizer, self._trainable)
        self._replayer = Replayer.if_possible(model, self._optimizer, terms, setup)
        self._gate = optimizing.Gate(self._optimizer)
        self._words = model.encoder.words
        self._words.sparse = device.type == "cpu" and isinstance(self._optimizer, FusedAdamW)
        self._loss_scale = _LossScale() if setup.precision == "fp16" else None
        self._writer = None
        if setup.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(setup.tensorboard))

    def step(self, shares: Sequence[Share], modules: set[str], lr: float) -> StepResult:
        if not self._model.training:  # Setting it walks every module, which a replay would feel.
            self._model.train()
        optimizing.set_rate(self._optimizer, lr)
        scale = self._loss_scale.cur_scale if self._loss_scale else 1.0
        replayed = self._replayer and self._replayer.step(shares, modules, scale)
        loss, norm = replayed or self._step_eagerly(shares, modules, scale)
        result = StepResult(loss, lr, norm)
        if self._loss_scale:
            self._loss_scale.update(overflowed=not result.applied)
        return result

    @torch.no_grad()
    def infer(self, computation: Computation) -> Tensor:
        self._model.eval()
        return self._run(computation)

    def between_steps(self) -> AbstractContextManager[None]:
        is_int8 = self._setup.precision == "int8"
        return self._model.while_frozen(torch.int8) if is_int8 else nullcontext()

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._writer:
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, step)

    def untrained(self) -> dict[str, Tensor]:
        everything = self._model.state_dict()
        return {name: x for name, x in everything.items() if name not in self._trainable}

    def counters(self) -> dict[str, Any]:
        return {
            "optimizer_steps": self.state.step_counts(),
            "scheduler_step": -1,
            "loss_scale": asdict(self._loss_scale) if self._loss_scale else {},
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        self.state.set_step_counts(counters["optimizer_steps"])
        if self._loss_scale:
            known = asdict(self._loss_scale).keys() & counters["loss_scale"].keys()
            self._loss_scale = _LossScale(**{key: counters["loss_scale"][key] for key in known})

    def hand_back(self) -> None:
        self._model.cpu()

    def close(self) -> None:
        self._optimizer.state.clear()
        self._words.sparse = False
        if self._replayer:
            self._replayer.close()
        graphs.release(self._model.bert)
        self._model.zero_grad()
        if self._writer:
            self._writer.close()

    def _step_eagerly(
        self, shares: Sequence[Share], modules: set[str], scale: float
    ) -> tuple[float, float]:
        losses = []
        with gradient_norms.noting() as notes:
            for share in shares:
                value = self._run(share.loss)
                losses.append(value.detach())
                (value if scale == 1 else value * scale).backward()
        noted, others = notes.split(x.grad for x in self._trainable.values() if x.grad is not None)
        loss, squares = optimizing.together(losses, others).cpu()  # The step's one wait.
        norm = (squares + noted).sqrt() / scale
        if norm.isfinite():
            self._gate.open_modules = modules
            self._gate.grad_scale = float(optimizing.grad_scale(norm, scale, self._setup))
            self._update()
        self._optimizer.zero_grad()
        return float(loss), float(norm)

    def _run(self, computation: Computation) -> Tensor:
        with self._setup.in_precision(self._device):
            return self._model(computation)

    def _update(self) -> None:
        weights = list(self._trainable.values())
        before = [each.detach().clone() for each in weights] if self._radius else []
        self._optimizer.step()
        if self._radius:
            optimizing.pull_back(weights, before, self._radius, _norm)


def _norm(tensors: list[Tensor]) -> Tensor:
    return kernels.sum_of_squares(tensors).sqrt().cpu()
