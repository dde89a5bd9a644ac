from torch import Tensor

from minbert_fast.ops.cpu.arguments import rows
from minbert_fast.ops.native import array, cpu_library, pointer


def forward(x: Tensor, bias: Tensor, out: Tensor) -> None:
    cpu_library().minbert_bias_gelu_forward(rows(x), *map(array, (x, bias, out)))


def backward(grad: Tensor, x: Tensor, bias: Tensor, grad_x: Tensor, sums: Tensor) -> None:
    arrays = map(array, (grad, x, bias, grad_x))
    cpu_library().minbert_bias_gelu_backward(rows(x), *arrays, pointer(sums))
