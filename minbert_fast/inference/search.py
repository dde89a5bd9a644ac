"""Exact nearest neighbours by cosine, over vectors that need not fit in memory."""

from collections.abc import Iterator
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from minbert_fast.errors import InputError, first_line

_VECTORS_PER_BLOCK, _QUERIES_PER_BLOCK = 8192, 1024


class Neighbours(NamedTuple):
    """Each is [queries, top], with the nearest first."""

    rows: np.ndarray
    cosines: np.ndarray


def nearest(queries: np.ndarray, vectors: Any, top: int) -> Neighbours:
    if top < 1:
        raise InputError(f"top must be 1 or more; got {top}")
    directions = F.normalize(torch.from_numpy(queries))
    cosines, rows = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for start, block in _blocks(vectors, queries.shape[1]):
        # `embed` leaves NaN for a row that it cannot read.
        usable = block.isfinite().all(1).nonzero().squeeze(1)
        block, count = F.normalize(block[usable]), min(top, len(usable))
        found = [(each @ block.T).topk(count) for each in directions.split(_QUERIES_PER_BLOCK)]
        cosines = torch.cat([cosines, torch.cat([each.values for each in found])], 1)
        rows = torch.cat([rows, start + usable[torch.cat([each.indices for each in found])]], 1)
        cosines, kept = cosines.topk(min(top, cosines.shape[1]))
        rows = rows.gather(1, kept)
    return Neighbours(rows.numpy(), cosines.numpy())


def _blocks(vectors: Any, width: int) -> Iterator[tuple[int, torch.Tensor]]:
    if not isinstance(vectors, str | PathLike):
        vectors = np.asarray(vectors)
    whole = _open(vectors)
    if whole.ndim != 2 or whole.shape[1] != width or whole.dtype.kind not in "fiu":
        raise InputError(
            f"expected vectors of shape [rows, {width}], as this model's `embed` gives; "
            f"got {whole.dtype} of shape {list(whole.shape)}"
        )
    for start in range(0, len(whole), _VECTORS_PER_BLOCK):
        # A file is mapped anew each time, or every page that was read would stay resident.
        block = _open(vectors)[start : start + _VECTORS_PER_BLOCK]
        yield start, torch.from_numpy(block.astype(np.float32, subok=False))


def _open(vectors: Any) -> np.ndarray:
    if isinstance(vectors, np.ndarray):
        return vectors
    try:
        return np.lib.format.open_memmap(vectors, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{vectors} does not read as .npy: {first_line(error)}") from None
