"""Attention for the padded positions that something reads.

In transformers such a position attends to its sequence's real tokens, and nothing attends to it. So
they can follow the real tokens in a packed batch, and differ from them in this one step.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops.distances import Distances


@dataclass(frozen=True)
class Onlookers:
    """Rows of the packed batch, in grids of [sequences that have onlookers, the most of any]."""

    width: int  # Of the padded batch.
    queries: Tensor
    keys: Tensor
    is_key: Tensor  # False where `keys` is only filled up.
    slots: Tensor  # Where each onlooker lies in the flattened `queries`.
    columns: Tensor  # Of every packed row, in the padded batch.

    @classmethod
    def after(cls, real: Tensor, read: Tensor, device: torch.device) -> "Onlookers":
        """Masks of the real tokens and of the onlookers, on the host."""
        lengths, counts = real.sum(1), read.sum(1)
        keys, is_key = _grid(lengths, counts > 0)
        queries, is_query = _grid(counts, counts > 0)
        slots = is_query.flatten().nonzero().squeeze(1)
        columns = torch.cat([each.nonzero()[:, 1] for each in (real, read)])
        parts = queries + lengths.sum(), keys, is_key, slots, columns
        return cls(real.shape[1], *(part.to(device, non_blocking=True) for part in parts))

    def attend(self, qkv: Tensor, dropout: float, distances: Distances) -> Tensor:
        """qkv: [tokens + onlookers, 3, heads, head size]. Returns [onlookers, heads, head size]."""
        q, k, v = (
            part.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
            for part, rows in zip(qkv.unbind(1), (self.queries, self.keys, self.keys), strict=True)
        )
        terms = torch.where(self.is_key[:, None, None], 0.0, -torch.inf)
        if distances.matter:
            terms = terms + distances.terms(self.columns[self.queries], self.columns[self.keys])
        # One that sees no token gets zeros, as from SDPA, whichever kernel runs.
        is_empty = terms.isneginf().all(-1, keepdim=True)
        terms = terms.masked_fill(is_empty, 0).to(q.dtype)
        context = F.scaled_dot_product_attention(q, k, v, terms, dropout)
        context = context.masked_fill(is_empty, 0)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, self.slots)


def _grid(counts: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    starts, counts = (counts.cumsum(0) - counts)[chosen], counts[chosen]
    columns = torch.arange(max(1, int(counts.max())), device=counts.device)
    is_used = columns < counts[:, None]
    return (starts[:, None] + columns) * is_used, is_used
