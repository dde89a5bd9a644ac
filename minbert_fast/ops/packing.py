"""Where each sequence lies in a batch without padding."""

import copy
import operator
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor


class Packing:
    """Sequences laid end to end: sequence i is the rows `offsets[i]:offsets[i + 1]`.

    It is built from lengths on the host, so no kernel waits on the device to learn its grid.
    """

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
        moved.offsets = _send(self.offsets, device)
        return moved


def _send(offsets: Tensor, device: torch.device | str) -> Tensor:
    # A copy to the host must block, or the CPU kernels could read it before it arrives.
    return offsets.to(device, non_blocking=offsets.is_cpu)
