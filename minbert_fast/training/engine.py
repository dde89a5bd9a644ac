"""One stage's DeepSpeed engine. ZeRO partitions the trainable parameters once, at start-up, so each
stage gets an engine of its own, on its own copy of the model."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.optim import kernels
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.tasks.model import MultitaskModel
from minbert_fast.training import deepspeed_internals as internals
from minbert_fast.training.engine_config import PRECISIONS, EngineConfig
from minbert_fast.training.plan import StagePlan, module_of
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.settings import Settings

Computation = Callable[[MultitaskModel], Tensor]


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float
    applied: bool  # False when a non-finite gradient left the weights as they were.


class _Gate:
    """Decides, as DeepSpeed calls the optimizer, which groups move and how gradients are scaled.

    ZeRO gives an idle head a zero gradient, so momentum and decay would go on moving it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.open_modules: set[str] = set()
        self.grad_scale = 1.0
        self._groups: list[dict[str, Any]] = []
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._groups = optimizer.param_groups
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
        self._deepspeed = internals.import_deepspeed()
        model = copy.deepcopy(weights).to(ranks.device).requires_grad_(False)
        self._trainable = {name: model.get_parameter(name) for name in plan.trainable}
        for param in self._trainable.values():
            param.requires_grad_()
        self._optimizer = config.optimizer_class(
            self._groups(plan.stage.weight_decay),
            lr=plan.stage.lr,
            betas=settings.betas,
            eps=settings.eps,
        )
        self._gate = _Gate(self._optimizer)
        self._engine, *_ = self._deepspeed.initialize(
            model=model, optimizer=self._optimizer, config=copy.deepcopy(config.deepspeed)
        )
        self._engine.global_samples = plan.steps.start * plan.batch_size
        if config.zero_stage and config.precision != "fp32":
            # DeepSpeed made its masters from the rounded 16-bit model.
            for name, param in self._trainable.items():
                self._set_master(param, weights.get_parameter(name).detach().to(ranks.device))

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

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), tag="deepspeed", save_latest=False)

    def load(self, folder: Path) -> None:
        loaded, _ = self._engine.load_checkpoint(str(folder), tag="deepspeed")
        if loaded is None:
            raise FileNotFoundError("DeepSpeed's files are missing")

    @torch.no_grad()
    def finish(self) -> None:
        """Gathers the fp32 master weights, and frees the engine."""
        for name, param in self._trainable.items():
            master = self._deepspeed.utils.safe_get_full_fp32_param(param)
            self._weights.get_parameter(name).copy_(param if master is None else master)
        self._engine.destroy()

    def _set_master(self, param: Tensor, value: Tensor) -> None:
        if self._config.zero_stage < 3:
            self._deepspeed.utils.safe_set_full_fp32_param(param, value)
            return
        # At stage 3 that call fails on a size that the number of ranks does not divide.
        rank, count = self._ranks.rank, self._ranks.count
        shards = F.pad(value.flatten(), (0, -value.numel() % count)).view(count, -1)
        self._deepspeed.utils.safe_set_local_fp32_param(param, shards[rank])

    def _groups(self, weight_decay: float) -> list[dict[str, Any]]:
        members: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)
        for name, param in self._trainable.items():
            members[module_of(name), param.dim() > 1].append(param)
        return [
            {"params": params, "module": module, "weight_decay": weight_decay if decays else 0.0}
            for (module, decays), params in members.items()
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
