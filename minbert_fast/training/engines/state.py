"""The fp32 weights that an engine trains, and their moments, however the ranks share them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.training.ranks import Ranks

MOMENTS = ("exp_avg", "exp_avg_sq")
Named = Iterable[tuple[str, Tensor]]


class Shard(NamedTuple):
    """A tensor that the optimizer updates."""

    group: int
    master: Tensor


class Piece(NamedTuple):
    """This rank's part of a parameter. It may be empty."""

    shape: torch.Size  # Of the whole parameter.
    shard: int
    start_in_shard: int
    start: int  # In the flattened parameter.
    size: int

    def of(self, shards: Sequence[Tensor]) -> Tensor:
        return shards[self.shard].view(-1)[self.start_in_shard :][: self.size]

    def within(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start :][: self.size]


@dataclass(frozen=True)
class State:
    """Whole tensors go in and out by name, so that any engine resumes any other's checkpoint. They
    go one at a time, so that no rank needs room for them all. Every rank makes the same calls."""

    optimizer: torch.optim.Optimizer
    shards: list[Shard]
    pieces: dict[str, Piece]
    sharers: Ranks | None = None  # None where this rank holds everything.

    @classmethod
    def unshared(cls, optimizer: torch.optim.Optimizer, params: dict[str, Tensor]) -> "State":
        groups = enumerate(optimizer.param_groups)
        group_of = {param: index for index, group in groups for param in group["params"]}
        pieces = {
            name: Piece(param.shape, index, 0, 0, param.numel())
            for index, (name, param) in enumerate(params.items())
        }
        return cls(optimizer, [Shard(group_of[x], x) for x in params.values()], pieces)

    def weights(self) -> list[Tensor]:
        """A tensor for each shard."""
        return [shard.master.data for shard in self.shards]

    def moments(self, kind: str) -> list[Tensor]:
        return [state_of(self.optimizer, shard.master)[kind] for shard in self.shards]

    def copy_of_weights(self) -> list[Tensor]:
        """On the host."""
        return [each.to("cpu", copy=True) for each in self.weights()]

    def whole(self, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """From tensors that are laid out as `weights` are. Copy what you keep."""
        for name, piece in self.pieces.items():
            if self.sharers is None:
                yield name, piece.of(shards).view(piece.shape)
                continue
            tensor = torch.zeros(piece.shape, dtype=torch.float32, device=self.sharers.device)
            piece.within(tensor).copy_(piece.of(shards))
            yield name, self.sharers.sum_in_place(tensor)

    def fill(self, shards: Sequence[Tensor], values: Named) -> None:
        for name, value in values:
            piece = self.pieces[name]
            piece.of(shards).copy_(piece.within(value))

    def step_counts(self) -> list[int]:
        """Of each parameter group. Apex counts them in the group, and torch in the state."""
        counts = [group.get("step", 0) for group in self.optimizer.param_groups]
        for group, master in self.shards:
            counts[group] = max(counts[group], int(state_of(self.optimizer, master)["step"]))
        return counts

    def set_step_counts(self, counts: list[int]) -> None:
        for group, master in self.shards:
            self.optimizer.param_groups[group]["step"] = counts[group]
            state_of(self.optimizer, master)["step"].fill_(counts[group])


def state_of(optimizer: torch.optim.Optimizer, tensor: Tensor) -> dict[str, Tensor]:
    """A head that has been idle so far gets the state that its first step would create."""
    state = optimizer.state[tensor]
    if "step" not in state:
        is_ours = isinstance(optimizer, FusedAdamW)
        state["step"] = torch.zeros((), device="cpu" if is_ours else tensor.device)
    for kind in MOMENTS:
        if kind not in state:
            state[kind] = torch.zeros_like(tensor)
    return state
