"""AdamW's step for a table whose gradient is sparse, as `nn.Embedding(sparse=True)` gives it.

The result is that of the dense gradient: every row decays, and goes on moving by its momentum.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from minbert_fast.ops import native, torch_internals


class _IdleRows(NamedTuple):
    """The rows whose moments the kernel has found to be zero."""

    mask: Tensor
    stamps: list[tuple[int, int]]  # They change if anything else writes or replaces a moment.


_known = WeakTensorKeyDictionary()  # By a table's first moment.


def holds_whole_rows(grad: Tensor) -> bool:
    return grad.is_cpu and grad.sparse_dim() == 1 and grad.numel() > 0


def step(described: Any, rows: Tensor, moments: list[Tensor], grad_scale: float) -> None:
    """`described` is the table's `AdamWTensor`, whose gradient holds `rows`, each once."""
    count = len(moments[0])
    stamps = [(each.data_ptr(), torch_internals.version_of(each)) for each in moments]
    idle = _known.get(moments[0])
    if idle is None or idle.stamps != stamps:
        idle = _known[moments[0]] = _IdleRows(rows.new_zeros(count, dtype=torch.bool), stamps)
    slots = rows.new_full((count,), -1).index_copy_(0, rows, torch.arange(len(rows), device="cpu"))
    native.cpu_library().minbert_adamw_rows(
        described,
        described.size // count,
        native.pointer(slots, torch.int64),
        native.pointer(idle.mask, torch.bool),
        grad_scale,
    )
