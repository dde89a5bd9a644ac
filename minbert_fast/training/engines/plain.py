"""The engine for one process. It trains the model in place, and never imports DeepSpeed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.ops import gradient_norms
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.settings.schema import Settings
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.engine import Computation, Engine, Setup, StepResult
from minbert_fast.training.plan import StagePlan
from minbert_fast.training.ranks import Ranks

_STEPS_TO_DOUBLE = 1000


@dataclass(frozen=True)
class PlainSetup(Setup):
    tensorboard: Path | None

    name = "plain"

    def __str__(self) -> str:
        return "the plain engine"

    def start(
        self, model: MultitaskModel, plan: StagePlan, settings: Settings, ranks: Ranks
    ) -> Engine:
        return PlainEngine(model, plan, settings, self, ranks.device)


@dataclass
class _LossScale:
    """Keeps fp16's small gradients from vanishing. Checkpoints hold it under DeepSpeed's names."""

    cur_scale: float = 2.0**16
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
        self,
        model: MultitaskModel,
        plan: StagePlan,
        settings: Settings,
        setup: PlainSetup,
        device: torch.device,
    ) -> None:
        for param in model.parameters():
            # Loaded weights may be mapped from their file, which could change during the run.
            param.data = param.data.to(device, copy=True)
        self._model, self._setup, self._device = model.to(device), setup, device
        self._radius = plan.stage.proximal_radius
        self._trainable, self._optimizer = optimizing.start_optimizer(model, plan, settings, setup)
        self._gate = optimizing.Gate(self._optimizer)
        self._words = model.encoder.embeddings.words
        self._words.sparse = device.type == "cpu" and isinstance(self._optimizer, FusedAdamW)
        self._loss_scale = _LossScale() if setup.precision == "fp16" else None
        self._writer = None
        if setup.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(setup.tensorboard))

    def step(self, shares: Sequence[Computation], modules: set[str], lr: float) -> StepResult:
        self._model.train()
        scale = self._loss_scale.cur_scale if self._loss_scale else 1.0
        loss = torch.zeros((), device=self._device)
        with gradient_norms.noting() as notes:
            for share in shares:
                value = self._run(share)
                loss += value.detach()
                (value * scale).backward()
        noted, others = notes.split(x.grad for x in self._trainable.values() if x.grad is not None)
        norm = (kernels.sum_of_squares(others).cpu() + noted).sqrt() / scale
        if applied := math.isfinite(norm):
            clip = float(kernels.clip_scale(norm, self._setup.max_grad_norm or math.inf))
            self._gate.open_modules, self._gate.grad_scale = modules, clip / scale
            self._update(lr)
        if self._loss_scale:
            self._loss_scale.update(overflowed=not applied)
        self._optimizer.zero_grad()
        return StepResult(float(loss), lr, float(norm), applied)

    @torch.no_grad()
    def infer(self, computation: Computation) -> Tensor:
        self._model.eval()
        return self._run(computation)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._writer:
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, step)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, param.data) for name, param in self._trainable.items())

    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights():
            weight.copy_(values[name])

    def moments(self, kind: str) -> dict[str, Tensor]:
        return {
            name: optimizing.state_of(self._optimizer, param)[kind]
            for name, param in self._trainable.items()
        }

    def set_moments(self, kind: str, values: Mapping[str, Tensor]) -> None:
        for name, moment in self.moments(kind).items():
            moment.copy_(values[name])

    def counters(self) -> dict[str, Any]:
        return {
            "optimizer_steps": optimizing.step_counts(self._optimizer, self._grouped()),
            "scheduler_step": -1,
            "loss_scale": asdict(self._loss_scale) if self._loss_scale else {},
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        optimizing.set_step_counts(self._optimizer, self._grouped(), counters["optimizer_steps"])
        if self._loss_scale:
            known = asdict(self._loss_scale).keys() & counters["loss_scale"].keys()
            self._loss_scale = _LossScale(**{key: counters["loss_scale"][key] for key in known})

    def gathered(self) -> MultitaskModel:
        return self._model

    def close(self) -> None:
        self._optimizer.state.clear()
        self._words.sparse = False
        self._model.zero_grad()
        self._model.cpu()
        if self._writer:
            self._writer.close()

    def _run(self, computation: Computation) -> Tensor:
        with self._setup.in_precision(self._device):
            return self._model(computation)

    def _update(self, lr: float) -> None:
        weights = list(self._trainable.values())
        before = [each.detach().clone() for each in weights] if self._radius else []
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        if self._radius:
            optimizing.pull_back(weights, before, self._radius, _norm)

    def _grouped(self) -> optimizing.Grouped:
        groups = enumerate(self._optimizer.param_groups)
        return [(index, param) for index, group in groups for param in group["params"]]


def _norm(tensors: list[Tensor]) -> Tensor:
    return kernels.sum_of_squares(tensors).sqrt().cpu()
