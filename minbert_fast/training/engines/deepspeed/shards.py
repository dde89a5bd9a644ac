"""Reads and writes whole tensors of a ZeRO engine's state, however the ranks share it.

Every rank must make the same calls.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.optimizing import state_of
from minbert_fast.training.ranks import Ranks

_ELEMENTS_PER_SWAP = 1 << 20


class Shards:
    def __init__(self, engine: Any, params: Mapping[str, Tensor], ranks: Ranks) -> None:
        self._engine, self._params, self._ranks = engine, params, ranks
        self._optimizer, self._stage = engine.basic_optimizer, engine.zero_optimization_stage()
        self._access = internals.import_deepspeed().utils

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The fp32 masters. Copy what you keep."""
        for name, param in self._params.items():
            yield name, self._access.safe_get_full_fp32_param(param) if self._stage else param.data

    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        """The masters only, and not the 16-bit model."""
        for name, param in self._params.items():
            value = values[name].detach().to(self._ranks.device)
            if self._stage == 0:
                param.data.copy_(value)
            elif self._stage < 3:
                self._access.safe_set_full_fp32_param(param, value)
            else:
                # That call fails here on a size that the number of ranks does not divide.
                count = self._ranks.count
                parts = F.pad(value.flatten(), (0, -value.numel() % count)).view(count, -1)
                self._access.safe_set_local_fp32_param(param, parts[self._ranks.rank])

    def moments(self, kind: str) -> dict[str, Tensor]:
        """On the first rank; the others get none."""
        with self._in_place_of_masters(kind):
            is_first = self._ranks.is_first
            return {name: each.to("cpu", copy=True) for name, each in self.weights() if is_first}

    def set_moments(self, kind: str, values: Mapping[str, Tensor]) -> None:
        with self._in_place_of_masters(kind):
            self.set_weights(values)

    @contextmanager
    def _in_place_of_masters(self, kind: str) -> Iterator[None]:
        """DeepSpeed finds a tensor's moments only in groups that took the first step. It always
        finds its masters, which are laid out in the same way."""
        self._swap(kind)
        try:
            yield
        finally:
            self._swap(kind)

    def _swap(self, kind: str) -> None:
        for shard in internals.master_shards(self._engine):
            flat = shard.data.view(-1), state_of(self._optimizer, shard)[kind].view(-1)
            for a, b in zip(*(each.split(_ELEMENTS_PER_SWAP) for each in flat), strict=True):
                kept = a.clone()
                a.copy_(b)
                b.copy_(kept)
