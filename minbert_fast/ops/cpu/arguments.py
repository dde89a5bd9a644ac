"""Builds the arguments that several C++ kernels take."""

from typing import Any

from torch import Tensor

from minbert_fast.ops import abi, native
from minbert_fast.ops.dropout import threshold_and_scale
from minbert_fast.ops.rows import CHUNK_ROWS


def rows(matrix: Tensor) -> Any:
    return abi.Rows(*matrix.shape, CHUNK_ROWS["cpu"])


def dropout(rate: float, seed: Tensor | None) -> Any:
    return abi.Dropout(0 if seed is None else int(seed), *threshold_and_scale(rate))


def norm(weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return abi.Norm(native.array(weight), native.array(bias), eps)
