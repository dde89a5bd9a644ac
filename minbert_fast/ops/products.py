"""One matrix product on a CPU: ours, torch's, or the int8 reference."""

import torch
from torch import Tensor

from minbert_fast.errors import warn_fallback
from minbert_fast.ops import backend, gradient_norms, int8, memory, torch_internals
from minbert_fast.ops.cpu import product, units
from minbert_fast.ops.cpu.product import Operand

_CPU = torch.device("cpu")


def own_unit(precision: torch.dtype) -> units.Unit | None:
    return units.chosen(precision) if backend.choose(_CPU).name == backend.CPU else None


@torch_internals.constant_result
def has_own_products(precision: torch.dtype) -> bool:
    """Whether ours run here, and beat torch's. Only ours can apply GELU."""
    return own_unit(precision) is not None


def multiply(
    left: Operand,
    right: Operand,
    precision: torch.dtype,
    out: Tensor,
    bias: Tensor | None = None,
    gelu_inputs: Tensor | None = None,
    is_weight_gradient: bool = False,
) -> Tensor:
    """out = (left right^T + bias) * gelu'(gelu_inputs)."""
    if unit := own_unit(precision):
        measured = is_weight_gradient and gradient_norms.wants(out)
        squares = product.multiply(unit, precision, left, right, out, bias, gelu_inputs, measured)
        if measured:
            gradient_norms.note(out, squares)
        return out
    a, b = _joined(left), _joined(right)
    if precision == torch.int8:
        if backend.choose(_CPU).name == backend.CPU:
            warn_fallback("int8 is using the slow PyTorch reference: this processor has no kernel")
        result = int8.product(a, b, product.spares_outliers(left, right))
        return out.copy_(result if bias is None else result + bias)
    # torch's own, but into kept memory: `F.linear` would fault each output in afresh.
    return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias, a, b.T, out=out)


def _joined(operand: Operand) -> Tensor:
    joined, count = operand.parts[0], len(operand.parts)
    if count > 1:
        shape = count * len(joined), joined.shape[1]
        joined = torch.cat(list(operand.parts), out=memory.empty(joined, shape))
    return joined.T if operand.transposed else joined
