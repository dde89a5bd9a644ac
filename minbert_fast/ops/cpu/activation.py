from torch import Tensor

from minbert_fast.ops.abi import ACTIVATIONS
from minbert_fast.ops.cpu.arguments import dropout, rows
from minbert_fast.ops.native import array, cpu_library, pointer


def forward(x: Tensor, bias: Tensor, activation: str, out: Tensor) -> None:
    code = ACTIVATIONS.index(activation)
    cpu_library().minbert_bias_activation_forward(rows(x), code, *map(array, (x, bias, out)))


def backward(
    grad: Tensor, x: Tensor, bias: Tensor, activation: str, grad_x: Tensor, sums: Tensor
) -> None:
    code, arrays = ACTIVATIONS.index(activation), map(array, (grad, x, bias, grad_x))
    cpu_library().minbert_bias_activation_backward(rows(x), code, *arrays, pointer(sums))


def gate_forward(x: Tensor, activation: str, rate: float, seed: Tensor | None, out: Tensor) -> None:
    code = ACTIVATIONS.index(activation)
    cpu_library().minbert_gate_forward(rows(out), code, array(x), dropout(rate, seed), array(out))


def gate_backward(
    grad: Tensor, x: Tensor, activation: str, rate: float, seed: Tensor | None, grad_x: Tensor
) -> None:
    code = ACTIVATIONS.index(activation)
    cpu_library().minbert_gate_backward(
        rows(grad), code, array(grad), array(x), dropout(rate, seed), array(grad_x)
    )
