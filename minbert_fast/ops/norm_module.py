"""The LayerNorm kernel as a module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast.errors import warn_fallback
from minbert_fast.ops import modes, torch_internals
from minbert_fast.ops._layer_norm import layer_norm
from minbert_fast.ops.rows import MAX_NORM_WIDTH


class FusedLayerNorm(nn.LayerNorm):
    """Takes the arguments and the state dict of Apex's `FusedLayerNorm`, on a CPU or a GPU.

    The result has the input's dtype. `memory_efficient` has no effect. On a CPU it calls torch's
    kernel, which is the faster one when there is nothing to fuse.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        **torch_options: Any,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, **torch_options)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a whole block.
            if self._takes_kernel(input):
                return self._by_kernel(input)
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def _takes_kernel(self, input: Tensor) -> bool:
        if type(input) is Tensor and input.is_cpu and self._suits_torch(input):
            return False
        tensors = [each for each in (input, self.weight, self.bias) if each is not None]
        others = [modes.describe(each) for each in tensors if not modes.is_plain(each)]
        return _takes_kernel(math.prod(self.normalized_shape), *others)

    def _suits_torch(self, input: Tensor) -> bool:
        if torch.jit.is_tracing():  # It would warn of the test of a shape.
            return True
        shape, weight = self.normalized_shape, self.weight
        stored = input.dtype if weight is None else weight.dtype
        is_autocast_pair = stored == torch.float32 and input.dtype == torch.bfloat16
        return (stored == input.dtype or is_autocast_pair) and input.shape[-len(shape) :] == shape

    def _by_kernel(self, input: Tensor) -> Tensor:
        shape, width = self.normalized_shape, math.prod(self.normalized_shape)
        if input.shape[-len(shape) :] != shape:
            raise ValueError(
                f"expected an input that ends in {list(shape)}; got {list(input.shape)}"
            )
        weight = input.new_ones(width) if self.weight is None else self.weight.flatten()
        bias = weight.new_zeros(width) if self.bias is None else self.bias.flatten()
        return layer_norm(input.flatten(-len(shape)), weight, bias, eps=self.eps).view(input.shape)


@torch_internals.constant_result
def _takes_kernel(width: int, *other_kinds: str) -> bool:
    reason = modes.tracer_reason() or modes.transform_reason()
    if other_kinds:
        reason = reason or f"it was given {other_kinds[0]}"
    if not 0 < width <= MAX_NORM_WIDTH:
        reason = f"it has no kernel for 0 or above {MAX_NORM_WIDTH} columns"
    if reason:
        warn_fallback(f"FusedLayerNorm is using torch's kernel, because {reason}")
    return reason is None
