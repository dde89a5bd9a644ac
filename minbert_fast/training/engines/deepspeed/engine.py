"""One stage's DeepSpeed engine. ZeRO partitions the trainable parameters once, at start-up, so each
stage gets an engine of its own, on its own copy of the model."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minbert_fast.errors import InputError, first_line
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.optim import kernels
from minbert_fast.settings.loading import automatic_schedule
from minbert_fast.settings.schema import Settings
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.deepspeed.shards import Shards
from minbert_fast.training.engines.engine import (
    HALF_PRECISIONS,
    Computation,
    Engine,
    Setup,
    StepResult,
)
from minbert_fast.training.plan import StagePlan
from minbert_fast.training.ranks import Ranks

_LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class DeepSpeedSetup(Setup):
    deepspeed: dict[str, Any]
    # Whether we take the gradient norm and hand the optimizer a scale. DeepSpeed's own clipping
    # and overflow check cost several more passes over the gradients.
    clips_in_optimizer: bool

    name = "deepspeed"

    @property
    def zero_stage(self) -> int:
        return self.deepspeed["zero_optimization"]["stage"]

    def for_stage(self, lr: float, warmup: float, steps: int) -> dict[str, Any]:
        """A copy for DeepSpeed, with the scheduler's "auto" values filled in."""
        deepspeed, automatic = copy.deepcopy(self.deepspeed), automatic_schedule(lr, warmup, steps)
        params = deepspeed.get("scheduler", {}).get("params", {})
        params |= {key: automatic[key] for key, value in params.items() if value == "auto"}
        return deepspeed

    def __str__(self) -> str:
        return f"ZeRO stage {self.zero_stage}"

    def start(
        self, model: MultitaskModel, plan: StagePlan, settings: Settings, ranks: Ranks
    ) -> Engine:
        with ExitStack() as connection:
            connection.enter_context(internals.connected(ranks))
            engine = DeepSpeedEngine(model, plan, settings, self, ranks)
            engine.connection = connection.pop_all()
        return engine


class DeepSpeedEngine(Engine):
    connection: ExitStack

    def __init__(
        self,
        weights: MultitaskModel,
        plan: StagePlan,
        settings: Settings,
        config: DeepSpeedSetup,
        ranks: Ranks,
    ) -> None:
        """`weights` stays in fp32 on the host; `gathered` writes the stage's result back to it."""
        self._weights, self._config, self._ranks = weights, config, ranks
        self._radius = plan.stage.proximal_radius
        model = copy.deepcopy(weights).to(ranks.device)
        self._trainable, self._optimizer = optimizing.start_optimizer(model, plan, settings, config)
        self._gate = optimizing.Gate(self._optimizer)
        self._engine, *_ = internals.import_deepspeed().initialize(
            model=model,
            optimizer=self._optimizer,
            config=config.for_stage(plan.stage.lr, plan.stage.warmup, len(plan.steps)),
        )
        self._shards = Shards(self._engine, self._trainable, ranks)
        self._engine.global_samples = plan.steps.start * plan.batch_size
        if config.zero_stage and config.precision in HALF_PRECISIONS:
            # DeepSpeed made its masters from the rounded 16-bit model.
            self._shards.set_weights(weights.state_dict())

    def step(self, shares: Sequence[Computation], modules: set[str], lr: float) -> StepResult:
        self._engine.train()
        loss = torch.zeros((), device=self._ranks.device)
        for index, share in enumerate(shares):
            if index:
                self._engine.step()  # Between micro-batches it only counts them.
            value = self._run(share)
            loss += value.detach()
            # DeepSpeed averages over ranks and micro-batches, where shares must add up.
            self._engine.backward(value * (self._ranks.count * len(shares)))
        if self._engine.lr_scheduler is None:
            for group in self._optimizer.param_groups:
                group["lr"] = lr
        lr = self._optimizer.param_groups[0]["lr"]

        before = [shard.detach().clone() for shard in self._masters()] if self._radius else []
        self._gate.open_modules = modules
        if self._config.clips_in_optimizer:
            total = self._global_norm(self._gradients())
            norm = float(total)
            applied = math.isfinite(norm)
            if not applied:
                self._gate.open_modules = set()
            limit = self._config.max_grad_norm or math.inf
            self._gate.grad_scale = float(kernels.clip_scale(total, limit))
            self._engine.step()
        else:
            self._engine.step()
            applied = self._engine.was_step_applied()
            norm = float(self._engine.get_global_grad_norm() or 0.0) if applied else math.nan
        if (
            self._radius
            and applied
            and optimizing.pull_back(self._masters(), before, self._radius, self._global_norm)
        ):
            internals.publish_masters(self._engine)
        return StepResult(float(self._ranks.sum(loss)), lr, norm, applied)

    @torch.no_grad()
    def infer(self, computation: Computation) -> Tensor:
        self._engine.eval()
        return self._run(computation)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._engine.monitor.enabled:
            self._engine.monitor.write_events([(tag, value, step) for tag, value in values.items()])

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._shards.weights()

    def moments(self, kind: str) -> dict[str, Tensor]:
        return self._shards.moments(kind)

    def set_moments(self, kind: str, values: Mapping[str, Tensor]) -> None:
        self._shards.set_moments(kind, values)

    def counters(self) -> dict[str, Any]:
        shards = internals.grouped_master_shards(self._engine)
        scheduler, scaler = self._engine.lr_scheduler, internals.loss_scale_state(self._engine)
        return {
            "optimizer_steps": optimizing.step_counts(self._optimizer, shards),
            "scheduler_step": scheduler.last_batch_iteration if scheduler else -1,
            "loss_scale": {key: scaler[key] for key in _LOSS_SCALE_KEYS if key in scaler},
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        shards = internals.grouped_master_shards(self._engine)
        optimizing.set_step_counts(self._optimizer, shards, counters["optimizer_steps"])
        if counters["scheduler_step"] >= 0:
            self._engine.lr_scheduler.step(counters["scheduler_step"])
        internals.loss_scale_state(self._engine).update(counters["loss_scale"])

    def load_deepspeed_files(self, folder: Path) -> None:
        try:
            if self._engine.load_checkpoint(str(folder), tag="deepspeed")[0] is None:
                raise FileNotFoundError("DeepSpeed's files are missing")
        except (OSError, RuntimeError, EOFError) as error:
            raise InputError(
                f"{folder} does not load ({first_line(error)}); remove it to resume from the one "
                "before"
            ) from None

    @torch.no_grad()
    def gathered(self) -> MultitaskModel:
        for name, master in self._shards.weights():
            self._weights.get_parameter(name).copy_(master)
        return self._weights

    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        self._shards.set_weights(values)
        internals.publish_masters(self._engine)

    def close(self) -> None:
        with self.connection:
            self._engine.destroy()

    def _run(self, computation: Computation) -> Tensor:
        def in_precision(model: MultitaskModel) -> Tensor:
            with self._config.in_precision(self._ranks.device):
                return computation(model)

        return self._engine(in_precision)

    def _masters(self) -> list[Tensor]:
        return internals.master_shards(self._engine)

    def _gradients(self) -> list[Tensor]:
        if self._config.zero_stage:
            return internals.gradient_shards(self._engine)
        return [param.grad for param in self._trainable.values() if param.grad is not None]

    def _global_norm(self, shards: list[Tensor]) -> Tensor:
        squares = kernels.sum_of_squares(shards)
        # At stage 0 every rank holds everything.
        return (self._ranks.sum(squares) if self._config.zero_stage else squares).sqrt().cpu()
