import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minbert_fast.ops import abi, memory
from minbert_fast.ops.cpu.units import Unit
from minbert_fast.ops.native import array, pointer


class Operand(NamedTuple):
    """Up to three matrices of one shape and dtype, stacked. None is empty."""

    parts: Sequence[Tensor]
    transposed: bool = False
    activated: bool = False  # GELU is applied as it is read.


class _Workspace(threading.local):
    """Holds the packed left operand. It is kept, as a step makes 150 products."""

    _bytes: Tensor | None = None

    def at_least(self, size: int, like: Tensor) -> int:
        if self._bytes is None or self._bytes.nbytes < size:
            self._bytes = None
            self._bytes = memory.empty(like, [size], torch.uint8)
        return self._bytes.data_ptr()


_workspace = _Workspace()


def multiply(
    unit: Unit,
    precision: torch.dtype,
    left: Operand,
    right: Operand,
    out: Tensor,
    bias: Tensor | None = None,
    gelu_inputs: Tensor | None = None,
    measured: bool = False,
) -> float:
    """out = (left right^T + bias) * gelu'(gelu_inputs). If `measured`, returns out's sum of
    squares."""
    spared = spares_outliers(left, right)
    library, first = unit.library(), describe(left, precision, spared)
    return library.minbert_product(
        first,
        describe(right, precision, spared),
        abi.Output(array(out), pointer(bias), array(gelu_inputs), *out.shape, measured),
        _workspace.at_least(library.minbert_product_workspace_bytes(first), out),
        torch.get_num_threads(),
    )


def spares_outliers(left: Operand, right: Operand) -> bool:
    """In int8 the forward product does, as its error is most of the gradient's."""
    return not (left.transposed or right.transposed)


def describe(operand: Operand, precision: torch.dtype, spared: bool) -> Any:
    parts, transposed, activated = operand
    rows, columns = parts[0].shape
    rounding = abi.DTYPE_CODES[torch.float32 if precision == torch.int8 else precision]
    arrays, shape = tuple(map(array, parts)), (rows * len(parts), columns)
    return abi.Operand(arrays, rows, *shape, transposed, activated, spared, rounding)
