"""Stage 1's reduction and update, in a few launches for each group of parameters.

DeepSpeed's own copy each gradient three times, and call the optimizer for each group. Here it still
lays out the partitions, accumulates, scales the loss and runs the scheduler.
"""

from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import memory
from minbert_fast.optim import kernels
from minbert_fast.optim.update import Update
from minbert_fast.training.engines import optimizing
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.state import MOMENTS, state_of
from minbert_fast.training.ranks import Ranks


class ShortStep:
    def __init__(self, engine: Any, gate: optimizing.Gate, ranks: Ranks) -> None:
        self._optimizer, self._gate, self._ranks = engine.basic_optimizer, gate, ranks
        self._groups = internals.flat_groups(engine, ranks.rank)
        self._comm = internals.import_deepspeed(ranks.device.type).comm
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        # By group: each tensor to update, with its gradient.
        self._pending: dict[int, list[tuple[Tensor, Tensor]]] = {}
        internals.replace_reduction_and_update(engine, self._update)

    def reduce(self) -> list[Tensor]:
        """This rank's part of the gradient's sum over the ranks, for the modules in use."""
        for index, group in enumerate(self._groups):
            if not self._is_open(index):
                continue
            if self._ranks.count == 1:
                self._pending[index] = [(x, x.grad) for x in group.params if x.grad is not None]
            else:
                self._pending[index] = [(group.partition, self._scattered(group))]
        return [grad for pairs in self._pending.values() for _, grad in pairs]

    def forget_moments(self) -> None:
        self._states.clear()

    def _is_open(self, index: int) -> bool:
        return self._optimizer.param_groups[index]["module"] in self._gate.open_modules

    def _scattered(self, group: internals.FlatGroup) -> Tensor:
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in group.params]
        parts = [grad.reshape(-1) for grad in grads]
        if padding := len(group.flat) - sum(map(len, parts)):
            parts.append(group.flat.new_zeros(padding))
        for param in group.params:
            param.grad = None
        flat = torch.cat(parts, out=memory.empty(group.flat))
        if self._ranks.backend == "gloo":  # Its reduce-scatter is this, on one more copy.
            return self._ranks.sum_in_place(flat).chunk(self._ranks.count)[self._ranks.rank]
        self._comm.reduce_scatter_tensor(own := torch.empty_like(group.partition), flat)
        return own

    @torch.no_grad()
    def _update(self) -> None:
        moving = {index: pairs for index, pairs in self._pending.items() if self._is_open(index)}
        self._pending, updates = {}, []
        for index, pairs in moving.items():
            group = self._optimizer.param_groups[index]
            state_of(self._optimizer, group["params"][0])["step"].add_(1)
            group = optimizing.at_own_rate(group)
            updates += [Update(x, grad, self._state(index, x), group) for x, grad in pairs]
        kernels.apply(updates, self._gate.grad_scale)
        if self._ranks.count > 1:
            for index in moving:
                _, flat, partition = self._groups[index]
                self._comm.all_gather_into_tensor(flat, partition)

    def _state(self, index: int, tensor: Tensor) -> dict[str, Tensor]:
        """The part of its group's state that belongs to `tensor`, a view of the partition."""
        if tensor not in self._states:
            (master,) = self._optimizer.param_groups[index]["params"]
            state = state_of(self._optimizer, master)
            flats = {kind: state[kind] for kind in MOMENTS}
            if master.dtype != tensor.dtype:
                flats["master"] = master
            start = tensor.storage_offset() - self._groups[index].partition.storage_offset()
            # Through `.data`, so that a write to one part does not count as a write to the others.
            self._states[tensor] = {
                kind: flat[start:][: tensor.numel()].view(tensor.shape).data
                for kind, flat in flats.items()
            } | {"step": state["step"]}
        return self._states[tensor]
