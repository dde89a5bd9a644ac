"""Describes updates to the Triton kernel, in tables on the device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from minbert_fast.ops import backend
from minbert_fast.ops.rows import parts
from minbert_fast.optim.update import Update, coefficients_of

COLUMNS = 9


def apply(updates: Sequence[Update], grad_scale: Tensor | None) -> None:
    """Their parameters share a device and a dtype."""
    alike = defaultdict(list)
    for update in updates:
        alike[update.grad.dtype, update.group["amsgrad"]].append(update)
    for batch in alike.values():
        rows = coefficients_of(batch)
        tables = (
            describe(batch, range(len(batch))),
            torch.tensor(rows, dtype=torch.float32, device="cpu"),
        )
        tensors, coefficients = (x.to(batch[0].param.device, non_blocking=True) for x in tables)
        launch(batch, tensors, coefficients, grad_scale)


def describe(updates: Sequence[Update], coefficient_rows: Sequence[int]) -> Tensor:
    """[updates, COLUMNS], on the host."""
    table, first_chunk = [], 0
    for update, row in zip(updates, coefficient_rows, strict=True):
        table.append([first_chunk, update.param.numel(), row, *update.addresses()])
        first_chunk += _chunks(update)
    return torch.tensor(table, dtype=torch.int64, device="cpu")


def launch(
    updates: Sequence[Update],
    tensors: Tensor,
    coefficients: Tensor,
    grad_scale: Tensor | None,
    skips_nan: bool = False,
) -> None:
    """The updates share their dtypes and AMSGrad. In a graph, the tables can be filled later."""
    param, grad, _, group, _ = updates[0]
    kind = param.dtype, grad.dtype, group["amsgrad"]
    chunks, kernel = sum(map(_chunks, updates)), backend.kernels(backend.TRITON, "adamw")
    kernel.step(tensors[: len(updates)], coefficients, chunks, grad_scale, *kind, skips_nan)


def _chunks(update: Update) -> int:
    return parts(update.param.numel(), backend.kernels(backend.TRITON, "adamw").CHUNK)
