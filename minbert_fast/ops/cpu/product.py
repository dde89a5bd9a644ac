from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import memory
from minbert_fast.ops.abi import DTYPE_CODES, Operand
from minbert_fast.ops.native import array, cpu_library, pointer


def operand(parts: Sequence[Tensor], precision: torch.dtype, transposed: bool = False) -> Any:
    """Up to three matrices of one shape and dtype, stacked and rounded. None is empty."""
    rows, columns = parts[0].shape
    arrays = tuple(map(array, parts))
    return Operand(arrays, rows, rows * len(parts), columns, transposed, DTYPE_CODES[precision])


def multiply(left: Any, right: Any, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = left right^T + bias, with sums in fp32."""
    library = cpu_library()
    workspace = memory.empty(out, [library.minbert_product_workspace_bytes(left)], torch.uint8)
    threads = torch.get_num_threads()
    library.minbert_product(
        left, right, pointer(bias), array(out), pointer(workspace, torch.uint8), threads
    )
    return out
