"""The LayerNorm kernel as a module."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from minbert_fast.errors import warn_fallback
from minbert_fast.ops._layer_norm import layer_norm
from minbert_fast.ops.rows import MAX_NORM_WIDTH


class FusedLayerNorm(nn.LayerNorm):
    """Takes the arguments and the state dict of Apex's `FusedLayerNorm`, on a CPU or a GPU.

    The result has the input's dtype. `memory_efficient` has no effect.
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
        shape = self.normalized_shape
        if input.shape[-len(shape) :] != shape:
            raise ValueError(
                f"expected an input that ends in {list(shape)}; got {list(input.shape)}"
            )
        if (width := math.prod(shape)) > MAX_NORM_WIDTH:
            warn_fallback(f"FusedLayerNorm is using torch's kernel above {MAX_NORM_WIDTH} columns")
            return super().forward(input)
        weight = input.new_ones(width) if self.weight is None else self.weight.flatten()
        bias = weight.new_zeros(width) if self.bias is None else self.bias.flatten()
        return layer_norm(input.flatten(-len(shape)), weight, bias, eps=self.eps).view(input.shape)
