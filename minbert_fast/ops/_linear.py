"""The encoder's linear layers: torch's products, or ours where a processor suits them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops import backend, memory, modes, native, torch_internals
from minbert_fast.ops.cpu.product import multiply, operand
from minbert_fast.ops.registration import op


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Tensor:
    """Up to three layers that read the same x: [tokens, width], with their outputs side by side."""
    # Joined anew each time: ZeRO's writes leave no trace on a tensor, so a copy would go stale.
    bias = torch.cat(list(biases)) if biases else None
    precision = _our_precision(x, weights)
    if precision is None:
        return F.linear(x, weights[0] if len(weights) == 1 else torch.cat(list(weights)), bias)
    parts = [weight.contiguous() for weight in weights] + [None] * (3 - len(weights))
    return _forward(x.contiguous(), precision, None if bias is None else bias.float(), *parts)


@torch.compiler.assume_constant_result
def has_own_products(precision: torch.dtype) -> bool:
    """Whether ours run here, and beat torch's."""
    library, has_bf16 = native.cpu_library(), torch_internals.has_avx512_bf16()
    # With AMX, torch's have a faster unit.
    if not hasattr(library, "minbert_product") or torch_internals.has_amx():
        return False
    if native.active_isa() == "avx512":
        return precision == torch.bfloat16 and has_bf16
    if precision == torch.bfloat16:
        return not has_bf16
    # In fp32 torch calls MKL, which is tuned for Intel's processors.
    return bool(library.minbert_is_amd())


def _our_precision(x: Tensor, weights: Sequence[Tensor]) -> torch.dtype | None:
    """None where `F.linear` is to run."""
    if not x.is_cpu or x.numel() == 0:
        return None
    first, is_cast = weights[0], torch.is_autocast_enabled("cpu")
    precision = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
    # Shapes and types that do not fit go to torch, which names the fault.
    expected = (first.shape[0], x.shape[1]), first.dtype if is_cast else precision
    fits = first.shape[0] > 0 and all((w.shape, w.dtype) == expected for w in weights)
    if not fits or precision not in (torch.float32, torch.bfloat16):
        return None
    if backend.name_for(x, *weights) != backend.CPU:
        return None
    is_plain = precision == x.dtype == first.dtype == torch.float32
    return precision if is_plain or has_own_products(precision) else None


def _product(
    left: Tensor,
    right: Sequence[Tensor],
    precision: torch.dtype,
    out: Tensor,
    bias: Tensor | None = None,
    transposed: tuple[bool, bool] = (False, False),
) -> Tensor:
    """out = left right^T + bias, where `right`'s parts are stacked."""
    if has_own_products(precision):
        first = operand([left], precision, transposed[0])
        return multiply(first, operand(right, precision, transposed[1]), out, bias)
    # torch's own, but into kept memory: `F.linear` would fault each output in afresh.
    joined = right[0]
    if len(right) > 1:
        shape = len(right) * len(joined), joined.shape[1]
        joined = torch.cat(list(right), out=memory.empty(joined, shape))
    a, b = left.T if transposed[0] else left, joined if transposed[1] else joined.T
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def _given(*parts: Tensor | None) -> list[Tensor]:
    return [part for part in parts if part is not None]


def _allocate(x: Tensor, precision: torch.dtype, weights: list[Tensor]) -> Tensor:
    return memory.empty(x, (x.shape[0], len(weights) * weights[0].shape[0]), precision)


# Not a list of weights: autograd would not look inside it.
@op("linear", lambda x, precision, _, *parts: _allocate(x, precision, _given(*parts)))
def _forward(
    x: Tensor,
    precision: torch.dtype,
    bias: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    third: Tensor | None,
) -> Tensor:
    weights = _given(first, second, third)
    return _product(x, weights, precision, _allocate(x, precision, weights), bias)


def _few_rows_in_use(grad: Tensor) -> Tensor | None:
    """The rows that are not zero, if they are few. A head that reads only [CLS], or only masked
    words, leaves the last layer such a gradient, though it was given every row."""
    if 2 * int(grad[:, 0].count_nonzero()) > len(grad):
        return None
    rows = ((grad.amax(1) != 0) | (grad.amin(1) != 0)).nonzero().squeeze(1)
    return rows if 0 < 2 * len(rows) <= len(grad) else None


def _allocate_input_gradient(grad: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return memory.empty(grad, (grad.shape[0], weights[0].shape[1]), dtype)


@op("linear_input_backward", _allocate_input_gradient)
def _input_gradient(grad: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    out = _allocate_input_gradient(grad, weights, dtype)
    if (rows := _few_rows_in_use(grad)) is None:
        return _product(grad, weights, grad.dtype, out, transposed=(False, True))
    few = _allocate_input_gradient(grad := grad.index_select(0, rows), weights, dtype)
    _product(grad, weights, grad.dtype, few, transposed=(False, True))
    return out.zero_().index_copy_(0, rows, few)


def _allocate_weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.empty(x, (grad.shape[1], x.shape[1]), dtype)


@op("linear_weight_backward", _allocate_weight_gradient)
def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    out = _allocate_weight_gradient(grad, x, dtype)
    if (rows := _few_rows_in_use(grad)) is not None:
        grad, x = grad.index_select(0, rows), x.index_select(0, rows)
    return _product(grad, [x], grad.dtype, out, transposed=(True, True))


def _input_gradient_in_torch(grad: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return (grad @ torch.cat(weights).to(grad.dtype)).to(dtype)


def _weight_gradient_in_torch(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return (grad.T @ x.to(grad.dtype)).to(dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, _, *parts = inputs
    weights = _given(*parts)
    # Only the weights' gradient reads x.
    ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)
    ctx.x_dtype = x.dtype


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, *weights), grad = ctx.saved_tensors, grad.contiguous()
    x_learns, _, bias_learns = ctx.needs_input_grad[:3]
    of_input: Any = _input_gradient
    of_weights: Any = _weight_gradient
    if modes.needs_torch_gradient(grad):
        of_input, of_weights = _input_gradient_in_torch, _weight_gradient_in_torch
    grad_weights: Sequence[Tensor] = ()
    if x is not None:
        joined = of_weights(grad, x, weights[0].dtype)
        grad_weights = joined.chunk(len(weights)) if len(weights) > 1 else [joined]
    return (
        of_input(grad, weights, ctx.x_dtype) if x_learns else None,
        None,
        grad.sum(0).float() if bias_learns else None,
        *grad_weights,
        *[None] * (3 - len(grad_weights)),
    )


_forward.set_gradient(_save, _differentiate)
