"""One stage's DeepSpeed engine. ZeRO partitions the trainable parameters once, at start-up, so each
stage gets an engine of its own."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minbert_fast.encoder import graphs
from minbert_fast.errors import InputError, first_line
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.ops import gradient_norms
from minbert_fast.optim import kernels
from minbert_fast.settings.loading import automatic_schedule
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.deepspeed.loan import Loan
from minbert_fast.training.engines.deepspeed.short_step import ShortStep
from minbert_fast.training.engines.engine import (
    HALF_PRECISIONS,
    Computation,
    Engine,
    Setup,
    Share,
    StepResult,
    Terms,
)
from minbert_fast.training.ranks import Ranks

_LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def offload_device(zero: dict[str, Any], key: str) -> str:
    return zero[key].get("device", "none") if isinstance(zero.get(key), dict) else "none"


@dataclass(frozen=True)
class DeepSpeedSetup(Setup):
    deepspeed: dict[str, Any]
    # Whether we take the gradient norm and hand the optimizer a scale. DeepSpeed's own clipping
    # and overflow check cost several more passes over the gradients.
    clips_in_optimizer: bool
    bars_short_step: str | None  # The setting that does, if any.

    name = "deepspeed"

    @property
    def zero_stage(self) -> int:
        return self.deepspeed["zero_optimization"]["stage"]

    @property
    def offloads_optimizer(self) -> bool:
        return offload_device(self.deepspeed["zero_optimization"], "offload_optimizer") != "none"

    def for_stage(self, lr: float, warmup: float, steps: int) -> dict[str, Any]:
        """A copy for DeepSpeed, with the scheduler's "auto" values filled in."""
        deepspeed, automatic = copy.deepcopy(self.deepspeed), automatic_schedule(lr, warmup, steps)
        params = deepspeed.get("scheduler", {}).get("params", {})
        params |= {key: automatic[key] for key, value in params.items() if value == "auto"}
        return deepspeed

    def __str__(self) -> str:
        if self.zero_stage == 1 and self.bars_short_step:
            return f"ZeRO stage 1 (with DeepSpeed's own, slower step, for {self.bars_short_step})"
        return f"ZeRO stage {self.zero_stage}"

    def start(self, model: MultitaskModel, terms: Terms, ranks: Ranks) -> Engine:
        with ExitStack() as connection:
            connection.enter_context(internals.connected(ranks))
            engine = DeepSpeedEngine(model, terms, self, ranks)
            engine.connection = connection.pop_all()
        return engine


class DeepSpeedEngine(Engine):
    connection: ExitStack

    def __init__(
        self, model: MultitaskModel, terms: Terms, setup: DeepSpeedSetup, ranks: Ranks
    ) -> None:
        self._setup, self._ranks, self._radius = setup, ranks, terms.proximal_radius
        stage, deepspeed = setup.zero_stage, internals.import_deepspeed(ranks.device.type)
        is_rounded = stage > 0 and setup.precision in HALF_PRECISIONS
        unrounded = model.state_dict() if is_rounded else {}
        self._loan = Loan(model, terms.trainable, ranks.device, stage)
        borrowed = self._loan.borrowed
        self._trainable, self._optimizer = optimizing.start_optimizer(borrowed, terms, setup)
        self._gate = optimizing.Gate(self._optimizer)
        buffers = {name: x.data for name, x in borrowed.bert.named_buffers()}
        self._engine, *_ = deepspeed.initialize(
            model=borrowed,
            optimizer=self._optimizer,
            config=setup.for_stage(terms.lr, terms.warmup, len(terms.steps)),
        )
        # DeepSpeed rounds buffers too, which would change the angles of rotary positions.
        for name, buffer in buffers.items():
            if name.endswith("inv_freq"):
                borrowed.bert.get_buffer(name).data = buffer
        self._engine.train()
        self._engine.global_samples = terms.steps.start * terms.batch_size
        # At the lowest scale it would raise a bare Exception, before the trainer's own limit.
        internals.loss_scale_state(self._engine).update(raise_error_at_min_scale=False)
        self.state = internals.state(self._engine, self._trainable, ranks)
        if is_rounded:  # DeepSpeed made its masters from the 16-bit model.
            self.state.fill(self.state.weights(), ((x, unrounded[x]) for x in terms.trainable))
        elif stage in (1, 2) and not setup.offloads_optimizer:
            internals.use_weights_as_masters(self._engine, ranks.rank)
        self._short = None if setup.bars_short_step else ShortStep(self._engine, self._gate, ranks)
        # Then AdamW gets each gradient just as the backward pass wrote it.
        self._reduces_nothing = self._short is not None and ranks.count == 1
        words = borrowed.encoder.words
        words.sparse = self._reduces_nothing and ranks.device.type == "cpu"

    def step(self, shares: Sequence[Share], modules: set[str], lr: float) -> StepResult:
        if not self._engine.module.training:  # Setting it walks every module.
            self._engine.train()
        # DeepSpeed averages over micro-batches, and its own step over ranks. Shares must add up.
        factor = len(shares) * (1 if self._short else self._ranks.count)
        losses = []
        with gradient_norms.noting() as notes:
            for index, share in enumerate(shares):
                if index:
                    self._engine.step()  # Between micro-batches it only counts them.
                value = self._run(share.loss)
                losses.append(value.detach())
                self._engine.backward(value * factor)
        if self._engine.lr_scheduler is None:
            optimizing.set_rate(self._optimizer, lr)
        lr = self._optimizer.param_groups[0]["lr"]

        before = [shard.clone() for shard in self.state.weights()] if self._radius else []
        self._gate.open_modules = modules
        if self._setup.clips_in_optimizer:
            loss, norm = self._clip_and_update(losses, notes)
        else:
            loss = float(self._ranks.sum(sum(losses[1:], losses[0])))
            self._engine.step()
            applied = self._engine.was_step_applied()
            norm = float(self._engine.get_global_grad_norm() or 0.0) if applied else math.nan
        result = StepResult(loss, lr, norm)
        if (
            self._radius
            and result.applied
            and optimizing.pull_back(self.state.weights(), before, self._radius, self._global_norm)
        ):
            internals.publish_masters(self._engine)
        return result

    @torch.no_grad()
    def infer(self, computation: Computation) -> Tensor:
        self._engine.eval()
        return self._run(computation)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._engine.monitor.enabled:
            self._engine.monitor.write_events([(tag, value, step) for tag, value in values.items()])

    def untrained(self) -> dict[str, Tensor]:
        return self._loan.untrained()

    def counters(self) -> dict[str, Any]:
        scheduler, scaler = self._engine.lr_scheduler, internals.loss_scale_state(self._engine)
        return {
            "optimizer_steps": self.state.step_counts(),
            "scheduler_step": scheduler.last_batch_iteration if scheduler else -1,
            "loss_scale": {key: scaler[key] for key in _LOSS_SCALE_KEYS if key in scaler},
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        self.state.set_step_counts(counters["optimizer_steps"])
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

    def set_weights(self, shards: Sequence[Tensor]) -> None:
        super().set_weights(shards)
        internals.publish_masters(self._engine)

    def hand_back(self) -> None:
        # The moments make room for the whole model.
        self._optimizer.state.clear()
        if self._short:
            self._short.forget_moments()
        self._loan.repay(self.state.whole(self.state.weights()))

    def close(self) -> None:
        graphs.release(self._loan.borrowed.bert)
        with self.connection:
            self._engine.destroy()

    def _run(self, computation: Computation) -> Tensor:
        def in_precision(model: MultitaskModel) -> Tensor:
            with self._setup.in_precision(self._ranks.device):
                return computation(model)

        return self._engine(in_precision)

    def _clip_and_update(
        self, losses: list[Tensor], notes: gradient_norms.Notes
    ) -> tuple[float, float]:
        if self._short:
            grads = self._short.reduce()
        elif self._setup.zero_stage:
            grads = internals.gradient_shards(self._engine)
        else:
            grads = [param.grad for param in self._trainable.values() if param.grad is not None]
        noted, grads = notes.split(grads) if self._reduces_nothing else (0.0, grads)
        if self._setup.zero_stage == 0 and not self._ranks.is_first:
            grads = []  # Every rank holds them all.
        loss, squares = self._ranks.sum(optimizing.together(losses, grads)).cpu()  # The one wait.
        del grads  # The step frees each as it goes.
        scale = internals.loss_scale_state(self._engine).get("cur_scale", 1.0)
        norm = (squares + noted).sqrt() / scale
        if not norm.isfinite():
            self._gate.open_modules = set()
        if self._setup.precision == "fp16":
            internals.report_overflow(self._engine, not norm.isfinite())
        self._gate.grad_scale = float(optimizing.grad_scale(norm, scale, self._setup))
        internals.report_loss(self._engine, loss)
        self._engine.step()
        return float(loss), float(norm)

    def _global_norm(self, shards: list[Tensor]) -> Tensor:
        squares = kernels.sum_of_squares(shards)
        # At stage 0 every rank holds everything.
        return (self._ranks.sum(squares) if self._setup.zero_stage else squares).sqrt().cpu()
