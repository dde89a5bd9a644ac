"""Exact nearest neighbours by cosine, among vectors that come a block at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.errors import InputError

_QUERIES_PER_BLOCK = 1024


class Neighbours(NamedTuple):
    """Each is [queries, top], with the nearest first."""

    rows: np.ndarray
    cosines: np.ndarray


def nearest_among(queries: Tensor, blocks: Iterable[Tensor], top: int) -> Neighbours:
    if top < 1:
        raise InputError(f"top must be 1 or more; got {top}")
    directions, start = F.normalize(queries), 0
    cosines, rows = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for block in blocks:
        # `embed` leaves NaN for a row that it cannot read.
        usable = block.isfinite().all(1).nonzero().squeeze(1)
        others, count = F.normalize(block[usable]), min(top, len(usable))
        found = [(each @ others.T).topk(count) for each in directions.split(_QUERIES_PER_BLOCK)]
        cosines = torch.cat([cosines, torch.cat([each.values for each in found])], 1)
        rows = torch.cat([rows, start + usable[torch.cat([each.indices for each in found])]], 1)
        cosines, kept = cosines.topk(min(top, cosines.shape[1]))
        rows, start = rows.gather(1, kept), start + len(block)
    return Neighbours(rows.numpy(), cosines.numpy())
