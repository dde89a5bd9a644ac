"""One stage's DeepSpeed engine. ZeRO partitions the trainable parameters once, at start-up, so each
stage gets an engine of its own, on its own copy of the model."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minbert_fast.errors import InputError, first_line
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.settings.schema import Settings, Stage
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.deepspeed.config import PRECISIONS, EngineConfig
from minbert_fast.training.engines.deepspeed.shards import Shards
from minbert_fast.training.plan import StagePlan, module_of
from minbert_fast.training.ranks import Ranks

Computation = Callable[[MultitaskModel], Tensor]
_LOSS_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float
    applied: bool  # False when a non-finite gradient left the weights as they were.


class _Gate:
    """Decides, as DeepSpeed calls the optimizer, which groups move, at what rates, and how
    gradients are scaled.

    ZeRO gives an idle head a zero gradient, so momentum and decay would go on moving it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.open_modules: set[str] = set()
        self.grad_scale = 1.0
        self._groups: list[dict[str, Any]] = []
        self._rates: list[float] = []
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._groups = optimizer.param_groups
        # Scaled here, as DeepSpeed's schedulers give every group the same rate.
        self._rates = [group["lr"] for group in self._groups]
        for group in self._groups:
            group["lr"] *= group.get("lr_scale", 1.0)  # A checkpoint of format 1 has none.
        optimizer.param_groups = [
            group
            for group in self._groups
            if group["params"] and group["module"] in self.open_modules
        ]
        if isinstance(optimizer, FusedAdamW):
            return args, {**kwargs, "grad_scale": self.grad_scale}
        grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
        if grads and self.grad_scale != 1.0:
            torch._foreach_mul_(grads, self.grad_scale)
        return args, kwargs

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        optimizer.param_groups = self._groups
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate


class Engine:
    def __init__(
        self,
        weights: MultitaskModel,
        plan: StagePlan,
        settings: Settings,
        config: EngineConfig,
        ranks: Ranks,
    ) -> None:
        """`weights` stays in fp32 on the host; `finish` writes the stage's result back to it."""
        self._weights, self._config, self._ranks = weights, config, ranks
        self._radius = plan.stage.proximal_radius
        model = copy.deepcopy(weights).to(ranks.device).requires_grad_(False)
        self._trainable = {name: model.get_parameter(name) for name in plan.trainable}
        for param in self._trainable.values():
            param.requires_grad_()
        self._optimizer = config.optimizer_class(
            self._groups(plan.stage, model.encoder.depths()),
            lr=plan.stage.lr,
            betas=settings.betas,
            eps=settings.eps,
        )
        self._gate = _Gate(self._optimizer)
        self._engine, *_ = internals.import_deepspeed().initialize(
            model=model,
            optimizer=self._optimizer,
            config=config.for_stage(plan.stage.lr, plan.stage.warmup, len(plan.steps)),
        )
        self.shards = Shards(self._engine, self._trainable, ranks)
        self._engine.global_samples = plan.steps.start * plan.batch_size
        if config.zero_stage and config.precision != "fp32":
            # DeepSpeed made its masters from the rounded 16-bit model.
            self.shards.set_weights(weights.state_dict())

    def step(self, shares: Sequence[Computation], modules: set[str], lr: float) -> StepResult:
        """One optimizer step. `shares` are this rank's micro-batches' shares of the loss, and
        `modules` the parts of the model that they use."""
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
        if self._radius and applied:
            self._project(before, self._radius)
        return StepResult(float(self._ranks.sum(loss)), lr, norm, applied)

    @torch.no_grad()
    def infer(self, computation: Computation) -> Tensor:
        self._engine.eval()
        return self._run(computation)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._engine.monitor.enabled:
            self._engine.monitor.write_events([(tag, value, step) for tag, value in values.items()])

    def counters(self) -> dict[str, Any]:
        """What a checkpoint needs besides tensors."""
        scheduler, scaler = self._engine.lr_scheduler, internals.loss_scale_state(self._engine)
        return {
            "optimizer_steps": self.shards.steps(),
            "scheduler_step": scheduler.last_batch_iteration if scheduler else -1,
            "loss_scale": {key: scaler[key] for key in _LOSS_SCALE_KEYS if key in scaler},
        }

    def set_counters(self, counters: dict[str, Any]) -> None:
        self.shards.set_steps(counters["optimizer_steps"])
        if counters["scheduler_step"] >= 0:
            self._engine.lr_scheduler.step(counters["scheduler_step"])
        internals.loss_scale_state(self._engine).update(counters["loss_scale"])

    def load_deepspeed_files(self, folder: Path) -> None:
        """Those of a checkpoint of format 1."""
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
        """The model on the host, brought up to date with the fp32 master weights."""
        for name, master in self.shards.weights():
            self._weights.get_parameter(name).copy_(master)
        return self._weights

    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        """Of the trainable parameters."""
        self.shards.set_weights(values)
        internals.publish_masters(self._engine)

    def finish(self) -> None:
        """Gathers the weights, and frees the engine."""
        self.gathered()
        self._engine.destroy()

    def _groups(self, stage: Stage, depths: dict[Any, int]) -> list[dict[str, Any]]:
        members: dict[tuple[str, float, bool], list[Tensor]] = defaultdict(list)
        for name, param in self._trainable.items():
            lr_scale = stage.layer_lr_decay ** depths.get(param, 0)
            members[module_of(name), lr_scale, param.dim() > 1].append(param)
        return [
            {
                "params": params,
                "module": module,
                "lr_scale": lr_scale,
                "weight_decay": stage.weight_decay if decays else 0.0,
            }
            for (module, lr_scale, decays), params in members.items()
        ]

    def _run(self, computation: Computation) -> Tensor:
        def in_precision(model: MultitaskModel) -> Tensor:
            dtype = PRECISIONS[self._config.precision] if self._config.autocast else None
            with torch.autocast(self._ranks.device.type, dtype, enabled=self._config.autocast):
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

    @torch.no_grad()
    def _project(self, before: list[Tensor], radius: float) -> None:
        """Pulls the weights back into the ball of `radius` around `before`, which it overwrites."""
        masters, way_back = self._masters(), before
        torch._foreach_sub_(way_back, masters)
        distance = float(self._global_norm(way_back))
        if distance > radius:
            torch._foreach_add_(masters, way_back, alpha=1 - radius / distance)
            internals.publish_masters(self._engine)
