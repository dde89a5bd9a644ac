from torch import Tensor

from minbert_fast.ops.cpu.arguments import dropout, norm, rows
from minbert_fast.ops.native import array, cpu_library, pointer


def forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rate: float,
    seed: Tensor | None,
    out: Tensor,
) -> None:
    addends = map(array, (x, x_bias, residual))
    cpu_library().minbert_layer_norm_forward(
        rows(x), *addends, norm(weight, bias, eps), dropout(rate, seed), array(out)
    )


def backward(
    grad: Tensor,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    rate: float,
    seed: Tensor | None,
    grad_x: Tensor,
    grad_residual: Tensor,
    sums: Tensor,
) -> None:
    cpu_library().minbert_layer_norm_backward(
        rows(x),
        *map(array, (grad, x, x_bias, residual)),
        norm(weight, None, eps),
        dropout(rate, seed),
        *map(array, (grad_x, grad_residual)),
        pointer(sums),
    )
