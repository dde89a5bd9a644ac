"""Searches an array of vectors, or their file, which need not fit in memory."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

import numpy as np
import torch

from minbert_fast.errors import InputError, first_line
from minbert_fast.model.neighbours import Neighbours, nearest_among

_VECTORS_PER_BLOCK = 8192


def nearest(queries: np.ndarray, vectors: Any, top: int) -> Neighbours:
    return nearest_among(torch.from_numpy(queries), _blocks(vectors, queries.shape[1]), top)


def _blocks(vectors: Any, width: int) -> Iterator[torch.Tensor]:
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
        yield torch.from_numpy(block.astype(np.float32, subok=False))


def _open(vectors: Any) -> np.ndarray:
    if isinstance(vectors, np.ndarray):
        return vectors
    try:
        return np.lib.format.open_memmap(vectors, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{vectors} does not read as .npy: {first_line(error)}") from None
