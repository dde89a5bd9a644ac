"""Packs weights that no longer change, and runs a layer over them as one native call."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minbert_fast.ops import abi, memory, native
from minbert_fast.ops.cpu import arguments
from minbert_fast.ops.cpu.product import Operand, describe
from minbert_fast.ops.cpu.units import Unit
from minbert_fast.ops.native import pointer

_MOST_IMBALANCE = 4.0


class Weights(NamedTuple):
    """Of up to three linear layers that read the same input."""

    parts: Sequence[Tensor]
    bias: Tensor | None
    input_sizes: Tensor | None = None  # How large each input tends to be, where that is known.


class Packed:
    """Linear layers, in one block of memory that forked processes share."""

    def __init__(self, unit: Unit, precision: torch.dtype, layers: Sequence[Weights]) -> None:
        self._library, self._kept = unit.library(), list[Tensor]()
        self._kernels = _kernels(native.cpu_library())
        self.linears = [self._describe(each, precision) for each in layers]
        sizes = [self._library.minbert_frozen_bytes(each) for each in self.linears]
        sizes = [size + -size % 64 for size in sizes]
        self._kept.append(torch.frombuffer(memory.zeroed_pages(sum(sizes)), dtype=torch.uint8))
        address = self._kept[-1].data_ptr()
        for linear, size, layer in zip(self.linears, sizes, layers, strict=True):
            linear.packed, address = address, address + size
            parts = [part.detach().contiguous() for part in layer.parts]
            self._library.minbert_freeze(linear, describe(Operand(parts), precision, False))

    def keep(self, tensor: Tensor | None) -> Tensor | None:
        """A copy in fp32 that lives as long as the packed weights."""
        if tensor is None:
            return None
        self._kept.append(tensor.detach().to(torch.float32, copy=True).contiguous())
        return self._kept[-1]

    def run(self, layer: Any, batch: Any) -> None:
        """They are an `abi.FrozenLayer` and an `abi.FrozenBatch`."""
        self._library.minbert_frozen_layer(self._kernels, layer, batch)

    def _describe(self, layer: Weights, precision: torch.dtype) -> Any:
        outputs, inputs = layer.parts[0].shape
        balance = _balance(layer) if precision == torch.int8 else None
        vectors = (pointer(self.keep(each)) for each in (layer.bias, balance))
        return abi.FrozenLinear(None, *vectors, outputs * len(layer.parts), inputs)


class Tables:
    """`ops.embedding_layer_norm` with its checks made once, as they would take a tenth of a call
    on one text. The three tables and the norm are contiguous, in fp32, and of one width."""

    def __init__(self, tables: Sequence[Tensor], weight: Tensor, bias: Tensor, eps: float) -> None:
        self._kept = [each.detach() for each in (*tables, weight, bias)]
        self._arrays, self._sizes = list(map(native.array, tables)), list(map(len, tables))
        self._norm, self._width = arguments.norm(weight, bias, eps), len(weight)
        self._forward = native.cpu_library().minbert_embedding_forward

    def embed(self, ids: Sequence[Tensor]) -> Tensor | None:
        """None if an id is outside its table."""
        for column, size in zip(ids, self._sizes, strict=True):
            if (values := column.tolist()) and not 0 <= min(values) <= max(values) < size:
                return None
        out = memory.empty(self._kept[0], (len(values), self._width))
        pointers = (pointer(column, torch.int64) for column in ids)
        lookups = abi.Embeddings(*map(abi.Lookup, self._arrays, pointers))
        no_dropout = arguments.dropout(0.0, None)
        self._forward(arguments.rows(out), lookups, self._norm, no_dropout, native.array(out))
        return out


@torch.no_grad()
def _balance(layer: Weights) -> Tensor:
    """Moves size between each input and its weights until both are as large, where rounding costs
    the least (as in SmoothQuant, Xiao et al., 2023, but from the weights alone)."""
    squares = sum(torch.linalg.vecdot(x.float(), x.float(), dim=0) for x in layer.parts)
    sizes = torch.as_tensor(squares).sqrt()
    if layer.input_sizes is not None:
        sizes = sizes / layer.input_sizes.abs()
    balance = (sizes / sizes.median()).sqrt().nan_to_num(1.0)
    return balance.clamp(1 / _MOST_IMBALANCE, _MOST_IMBALANCE)


@cache
def _kernels(library: ctypes.CDLL) -> Any:
    functions = (getattr(library, f"minbert_{name}") for name, _ in abi.ForwardKernels._fields_)
    return abi.ForwardKernels(*(ctypes.cast(each, ctypes.c_void_p) for each in functions))
