"""Where each sequence lies in a batch without padding."""

import copy
import operator
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 8  # At any other length, torch pads attention's bias again in each call.


class Packing:
    """Sequences laid end to end: sequence i is the rows `offsets[i]:offsets[i + 1]`.

    It is built from lengths on the host, so no kernel waits on the device to learn its grid.
    """

    _grid: tuple[Tensor, Tensor] | None = None

    def __init__(self, lengths: Iterable[int], device: torch.device | str = "cpu") -> None:
        self.lengths = tuple(map(operator.index, lengths))
        if min(self.lengths, default=0) < 0:
            raise ValueError(f"a sequence's length cannot be negative; got {min(self.lengths)}")
        self.tokens = sum(self.lengths)
        self.max_length = max(self.lengths, default=0)
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int64, device="cpu")
        self.offsets: Tensor = _send(offsets, device)

    def __len__(self) -> int:
        return len(self.lengths)

    def to(self, device: torch.device | str) -> "Packing":
        moved = copy.copy(self)
        moved.offsets, moved._grid = _send(self.offsets, device), None
        return moved

    def grid(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For padding it: each token's place in a flattened [sequences, length], and attention's
        bias, [sequences, 1, 1, length], which hides the other places. All layers share them."""
        if self._grid is None or self._grid[1].dtype != dtype:
            with torch.inference_mode(False):  # A later call may train.
                self._grid = self._new_grid(dtype)
        return self._grid

    def _new_grid(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        columns = torch.arange(self.max_length + -self.max_length % _ALIGNMENT, device="cpu")
        is_real = columns < torch.tensor(self.lengths, device="cpu")[:, None]
        # An empty sequence's softmax needs a key too.
        bias = torch.where(is_real | (columns == 0), 0.0, -torch.inf).to(dtype)
        slots, device = is_real.flatten().nonzero().squeeze(1), self.offsets.device
        return _send(slots, device), _send(bias[:, None, None], device)


def _send(values: Tensor, device: torch.device | str) -> Tensor:
    # A copy to the host must block, or the CPU kernels could read it before it arrives.
    return values.to(device, non_blocking=values.is_cpu)
