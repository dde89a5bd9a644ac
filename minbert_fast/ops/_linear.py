"""The encoder's linear layers, in floating point or int8, with the GELU between two of them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.ops import backend, memory, modes, torch_internals
from minbert_fast.ops._activation import bias_gelu
from minbert_fast.ops.cpu.product import Operand
from minbert_fast.ops.products import has_own_products, multiply
from minbert_fast.ops.registration import op

_FLOATS = backend.DTYPES["cpu"]


def linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), int8: bool = False
) -> Tensor:
    """Up to three layers that read the same x: [tokens, width], with their outputs side by side.

    In int8 the result is bf16, whose rounding is far below int8's own.
    """
    # Joined anew each time: ZeRO's writes leave no trace on a tensor, so a copy would go stale.
    bias = torch.cat(list(biases)) if biases else None
    precision = our_precision(x, weights, int8)
    if precision is None:
        return F.linear(x, weights[0] if len(weights) == 1 else torch.cat(list(weights)), bias)
    return in_precision(x, precision, bias, weights)


def feed_forward(
    x: Tensor, first: Tensor, bias: Tensor, second: Tensor, int8: bool = False
) -> Tensor:
    """gelu(x first^T + bias) second^T."""
    precision = our_precision(x, [first], int8)
    if precision is None or not has_own_products(precision) or bias.shape != first.shape[:1]:
        return linear(bias_gelu(linear(x, [first], int8=int8), bias), [second], int8=int8)
    z = in_precision(x, precision, bias, [first])
    if our_precision(z, [second], int8) != precision:
        return linear(F.gelu(z), [second], int8=int8)
    # Our product applies GELU as it reads z, so the layer's largest activation is never stored.
    return in_precision(z, precision, None, [second], activated=True)


def check_int8_runs(device: torch.device) -> None:
    if device.type != "cpu":
        raise InputError(
            f"int8 runs only on a CPU, and this model is on {device.type}; use bf16 or fp16 there"
        )


def our_precision(x: Tensor, weights: Sequence[Tensor], int8: bool) -> torch.dtype | None:
    """None where `F.linear` is to run."""
    if int8:
        check_int8_runs(x.device)
    # Shapes and types that do not fit go to torch, which names the fault.
    if not x.is_cpu or x.numel() == 0 or not _fit(x, weights):
        return None
    if int8:
        return torch.int8 if _takes_int8(x, *weights) else None
    is_cast, stored = torch.is_autocast_enabled("cpu"), weights[0].dtype
    precision = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
    if precision not in _FLOATS or not (is_cast or stored == precision):
        return None
    if backend.name_for(x, *weights) != backend.CPU:
        return None
    is_plain = precision == x.dtype == stored == torch.float32
    return precision if is_plain or has_own_products(precision) else None


def _fit(x: Tensor, weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    expected = (first.shape[0], x.shape[1]), first.dtype, x.device
    return first.shape[0] > 0 and all((w.shape, w.dtype, w.device) == expected for w in weights)


def _takes_int8(*tensors: Tensor) -> bool:
    others = [modes.describe(x) for x in tensors if not modes.is_plain_or_traced(x)]
    return _int8_runs_on(*others, *(str(x.dtype) for x in tensors if x.dtype not in _FLOATS))


@torch_internals.constant_result
def _int8_runs_on(*other_kinds: str) -> bool:
    reason = f"it was given {other_kinds[0]}" if other_kinds else modes.transform_reason()
    if reason:
        warn_fallback(f"multiplying in floating point and not in int8, because {reason}")
    return reason is None


def in_precision(
    x: Tensor,
    precision: torch.dtype,
    bias: Tensor | None,
    weights: Sequence[Tensor],
    activated: bool = False,
) -> Tensor:
    parts = [weight.contiguous() for weight in weights] + [None] * (3 - len(weights))
    bias = None if bias is None else bias.float().contiguous()
    return _forward(x.contiguous(), precision, activated, bias, *parts)


def _given(*parts: Tensor | None) -> list[Tensor]:
    return [part for part in parts if part is not None]


def _allocate(x: Tensor, precision: torch.dtype, weights: list[Tensor]) -> Tensor:
    dtype = torch.bfloat16 if precision == torch.int8 else precision
    return memory.empty(x, (x.shape[0], len(weights) * weights[0].shape[0]), dtype)


# Not a list of weights: autograd would not look inside it.
@op("linear", lambda x, precision, _, __, *parts: _allocate(x, precision, _given(*parts)))
def _forward(
    x: Tensor,
    precision: torch.dtype,
    activated: bool,
    bias: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    third: Tensor | None,
) -> Tensor:
    weights = _given(first, second, third)
    out = _allocate(x, precision, weights)
    return multiply(Operand([x], activated=activated), Operand(weights), precision, out, bias)


def _few_rows_in_use(grad: Tensor) -> Tensor | None:
    """The rows that are not zero, if they are few. A head that reads only [CLS], or only masked
    words, leaves the last layer such a gradient, though it was given every row."""
    if 2 * int(grad[:, 0].count_nonzero()) > len(grad):
        return None
    rows = ((grad.amax(1) != 0) | (grad.amin(1) != 0)).nonzero().squeeze(1)
    return rows if 0 < 2 * len(rows) <= len(grad) else None


def _allocate_gradients(
    grad: Tensor, x: Tensor | None, weights: list[Tensor], x_dtype: torch.dtype | None, *_: Any
) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so a gradient that is not wanted is empty."""
    (tokens, outputs), width = grad.shape, weights[0].shape[1]
    return (
        memory.empty(grad, (0 if x_dtype is None else tokens, width), x_dtype),
        memory.empty(grad, (0 if x is None else outputs, width), weights[0].dtype),
    )


@op("linear_backward", _allocate_gradients)
def gradients(
    grad: Tensor,
    x: Tensor | None,
    weights: list[Tensor],
    x_dtype: torch.dtype | None,
    precision: torch.dtype,
    gelu_inputs: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The input's gradient unless `x_dtype` is None, and the stacked weights' unless `x` is."""
    grad_x, grad_weights = _allocate_gradients(grad, x, weights, x_dtype)
    rows, written = _few_rows_in_use(grad), grad_x
    if rows is not None:
        grad, written = grad[rows], grad_x.new_empty(len(rows), grad_x.shape[1])
        x, gelu_inputs = (None if each is None else each[rows] for each in (x, gelu_inputs))
    if x is not None:
        left, right = Operand([grad], True), Operand([x], True, activated=gelu_inputs is not None)
        multiply(left, right, precision, grad_weights, is_weight_gradient=True)
    if x_dtype is not None:
        left, right = Operand([grad]), Operand(weights, True)
        multiply(left, right, precision, written, gelu_inputs=gelu_inputs)
        if rows is not None:
            grad_x.zero_().index_copy_(0, rows, written)
    return grad_x, grad_weights


def _gradients_in_torch(
    grad: Tensor,
    x: Tensor | None,
    weights: list[Tensor],
    x_dtype: torch.dtype | None,
    _: torch.dtype,
    gelu_inputs: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    grad_x = (grad @ torch.cat(weights).to(grad.dtype)).to(x_dtype)
    if gelu_inputs is not None:
        grad_x = torch.ops.aten.gelu_backward(grad_x, gelu_inputs)
    if x is None:
        return grad_x, None
    multiplied = x if gelu_inputs is None else F.gelu(x)
    return grad_x, (grad.T @ multiplied.to(grad.dtype)).to(weights[0].dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.precision, ctx.activated, _, *parts = inputs
    weights = _given(*parts)
    ctx.x_dtype, ctx.weights_learn = x.dtype, any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(x if ctx.weights_learn or ctx.activated else None, *weights)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, *weights), grad = ctx.saved_tensors, grad.contiguous()
    x_learns, _, _, bias_learns = ctx.needs_input_grad[:4]
    backward: Any = _gradients_in_torch if modes.needs_torch_gradient(grad) else gradients
    grad_x, stacked = backward(
        grad,
        x if ctx.weights_learn else None,
        weights,
        ctx.x_dtype if x_learns else None,
        ctx.precision,
        x if ctx.activated else None,
    )
    grad_weights: Sequence[Tensor] = ()
    if ctx.weights_learn:
        grad_weights = stacked.chunk(len(weights)) if len(weights) > 1 else [stacked]
    grad_bias = grad.sum(0).float() if bias_learns else None
    absent = [None] * (3 - len(grad_weights))
    return grad_x if x_learns else None, None, None, grad_bias, *grad_weights, *absent


_forward.set_gradient(_save, _differentiate)
