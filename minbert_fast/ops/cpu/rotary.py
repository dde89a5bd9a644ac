from torch import Tensor

from minbert_fast.ops.cpu.arguments import rows
from minbert_fast.ops.native import array, cpu_library, pointer


def turn(qkv: Tensor, cosines: Tensor, sines: Tensor, direction: float, out: Tensor) -> None:
    turns = pointer(cosines), pointer(sines), direction
    cpu_library().minbert_rotary(rows(qkv.flatten(1)), qkv.shape[3], array(qkv), *turns, array(out))
