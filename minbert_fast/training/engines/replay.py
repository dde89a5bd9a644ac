"""Replays a whole step as one CUDA graph: both passes, the norm, the clip and AdamW."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from minbert_fast.encoder import graphs
from minbert_fast.errors import warn_fallback
from minbert_fast.families import view
from minbert_fast.model.fixed import Fixed
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.ops import native
from minbert_fast.ops.recording import Recorder
from minbert_fast.optim import tables
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.optim.update import Coefficients, Update, count_steps
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.engine import PRECISIONS, Setup, Share, Terms
from minbert_fast.training.engines.state import state_of

_ONLY_THE_ENCODER = "graph_replay replays only the encoder, because {}"


@dataclass(frozen=True)
class _Graph:
    recording: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    table: Tensor  # The graph reads it, so it must live as long.
    loss_and_norm: Tensor
    params: list[Tensor]  # Those that it moves.
    counts: list[Tensor]  # Their steps so far.
    count_of_group: dict[int, Tensor]


class Replayer:
    """Each task and size of batch gets a graph. They share their memory, as only one runs at a time
    and its result is read at once."""

    def __init__(self, model: MultitaskModel, optimizer: FusedAdamW, setup: Setup) -> None:
        self._model, self._optimizer, self._setup = model, optimizer, setup
        self._device = model.device
        self._graphs: dict[Hashable, _Graph] = {}
        self._recorder = Recorder(self._device)
        self._is_asked_for = bool(graphs.setting(model.bert))
        self._most_tokens = graphs.most_tokens(
            model.bert, self._device, PRECISIONS[setup.precision]
        )
        # The loss scale, and then each group's coefficients.
        size = 1 + len(optimizer.param_groups) * len(Coefficients._fields)
        self._numbers = torch.ones(size, dtype=torch.float32, device=self._device)

    @classmethod
    def if_possible(
        cls, model: MultitaskModel, optimizer: torch.optim.Optimizer, terms: Terms, setup: Setup
    ) -> Self | None:
        if model.stock_reason or view(model.bert).recomputes:
            return None  # The encoder says why.
        if not graphs.is_on(model.bert, model.device, PRECISIONS[setup.precision]):
            return None
        if not isinstance(optimizer, FusedAdamW):
            _warn_if_asked_for(model, "the optimizer is not FusedAdamW")
        elif terms.proximal_radius:
            _warn_if_asked_for(model, "proximal_radius is set")
        else:
            return cls(model, optimizer, setup)
        return None

    def close(self) -> None:
        self._graphs.clear()

    def step(
        self, shares: Sequence[Share], modules: set[str], loss_scale: float
    ) -> tuple[float, float] | None:
        """The loss and the gradient's norm; or None if no graph holds the whole step."""
        fixed = shares[0].fixed_loss(self._model)
        if fixed is None:
            _warn_if_asked_for(
                self._model,
                "a step has several micro-batches, a ranking loss, a head on tokens, masked words, "
                "retrieval, reranking, or a head or a loss of your own",
            )
            return None
        if fixed.tokens > self._most_tokens and not self._is_asked_for:
            return None
        key = fixed.key, *(each.shape for each in fixed.inputs)
        if key not in self._graphs:
            if reason := self._recorder.full_reason(spares_memory=not self._is_asked_for):
                graphs.say(self._model.bert, _ONLY_THE_ENCODER.format(reason))
                return None
            self._graphs[key] = self._record(fixed, modules)
        graph = self._graphs[key]
        for place, given in zip(graph.inputs, fixed.inputs, strict=True):
            place.copy_(given, non_blocking=True)
        self._numbers.copy_(self._numbers_for(graph, loss_scale), non_blocking=True)
        graph.recording.replay()
        # While the card works.
        count_steps(graph.counts, 1)
        torch.autograd.graph.increment_version(graph.params)
        loss, norm = graph.loss_and_norm.tolist()  # The step's one wait.
        if not math.isfinite(norm):
            count_steps(graph.counts, -1)
        return loss, norm

    def _numbers_for(self, graph: _Graph, loss_scale: float) -> Tensor:
        numbers = [loss_scale]
        for index, group in enumerate(self._optimizer.param_groups):
            step = float(graph.count_of_group.get(index, 0)) + 1
            numbers += Coefficients.of(optimizing.at_own_rate(group), step)
        return torch.tensor(numbers, dtype=torch.float32, device="cpu")

    def _record(self, fixed: Fixed, modules: set[str]) -> _Graph:
        inputs = [each.to(self._device) for each in fixed.inputs]
        # While it is all zeros, AdamW's kernel moves nothing.
        rows = sum(len(group["params"]) for group in self._optimizer.param_groups)
        table = torch.zeros(rows, tables.COLUMNS, dtype=torch.int64, device=self._device)
        launch = partial(self._launch, fixed, inputs, table, modules)
        with self._recorder.rehearsed(launch):  # That also creates the moments.
            recording, (loss_and_norm, groups, updates) = self._recorder.record(launch)
        for update in updates:
            for tensor in (update.param, update.grad):
                native.pointer(tensor, tensor.dtype)  # It refuses what a kernel cannot read.
        # Only now are the gradients' addresses known.
        table[: len(updates)].copy_(tables.describe(updates, groups))
        counts = [update.state["step"] for update in updates]
        params = [update.param for update in updates]
        by_group = dict(zip(groups, counts, strict=True))
        return _Graph(recording, inputs, table, loss_and_norm, params, counts, by_group)

    def _launch(
        self, fixed: Fixed, inputs: list[Tensor], table: Tensor, modules: set[str]
    ) -> tuple[Tensor, list[int], list[Update]]:
        """A step in which the device decides everything. Also gives each update's group."""
        loss_scale, coefficients = self._numbers[0], self._numbers[1:]
        with self._setup.in_precision(self._device):
            loss = fixed.compute(*inputs)
        (loss * loss_scale).backward()
        groups, updates = [], []
        for index, group in enumerate(self._optimizer.param_groups):
            for param in group["params"]:
                if group["module"] in modules and param.grad is not None:
                    groups.append(index)
                    updates.append(
                        Update(param, param.grad, state_of(self._optimizer, param), group)
                    )
        self._optimizer.zero_grad()
        loss, squares = optimizing.together([loss.detach()], [each.grad for each in updates])
        norm = squares.sqrt() / loss_scale
        scale = optimizing.grad_scale(norm, loss_scale, self._setup)
        scale.masked_fill_(~norm.isfinite(), torch.nan)
        tables.launch(updates, table, coefficients, scale.float(), skips_nan=True)
        return torch.stack([loss, norm]), groups, updates


def _warn_if_asked_for(model: MultitaskModel, reason: str) -> None:
    if graphs.setting(model.bert):
        warn_fallback(_ONLY_THE_ENCODER.format(reason))
