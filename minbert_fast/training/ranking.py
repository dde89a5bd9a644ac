"""The multiple-negatives ranking loss, with negatives from every rank."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def ranking_loss(anchors: Tensor, positives: Tensor, text_ids: Tensor, scale: float) -> Tensor:
    """Each anchor's loss for picking its own positive, by cosine, among all ranks' positives.

    anchors, positives: [pairs, hidden]. text_ids: [pairs, 2], equal where texts are. Every rank
    must call this, even with no pairs.
    """
    first, total = _place(len(anchors), anchors.device)
    candidates = _gather(F.normalize(positives.float()), first, total)
    all_ids = _gather(text_ids, first, total)
    with torch.autocast(anchors.device.type, enabled=False):
        scores = scale * F.normalize(anchors.float()) @ candidates.T
    own = torch.arange(first, first + len(anchors), device=anchors.device)[:, None]
    # A pair that shares a text with this one holds a paraphrase of the anchor, not a negative.
    related = (text_ids[:, None, :, None] == all_ids[None, :, None, :]).flatten(2).any(dim=2)
    is_own = own == torch.arange(total, device=anchors.device)
    return scores.masked_fill(related & ~is_own, -torch.inf).logsumexp(dim=1) - scores.diagonal(
        first
    )


def _is_distributed() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def _place(count: int, device: torch.device) -> tuple[int, int]:
    """Where this rank's rows start among all ranks', and how many there are in all."""
    if not _is_distributed():
        return 0, count
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    counts[dist.get_rank()] = count
    dist.all_reduce(counts)
    return int(counts[: dist.get_rank()].sum()), int(counts.sum())


def _gather(rows: Tensor, first: int, total: int) -> Tensor:
    if not _is_distributed():
        return rows
    return _SumOverRanks.apply(F.pad(rows, (0, 0, first, total - first - len(rows))))


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss reads the sum, so its gradient is summed over the ranks too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)
