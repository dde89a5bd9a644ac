"""A layer's linear maps. Two of them leave their bias for the next kernel to add."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.errors import warn_fallback
from minbert_fast.families.views import Layer
from minbert_fast.ops import joining
from minbert_fast.ops._linear import feed_forward, linear


class Dense:
    """Reads each weight where it lies."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def query_key_value(self, x: Tensor) -> Tensor:
        return self._project(self.layer.query_key_value, x)

    def attention_output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._product_and_bias(self.layer.attention_branch.dense, x)

    def feed_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.layer.expansion, self.layer.feed_forward_branch.dense
        if isinstance(first, nn.Linear) and isinstance(second, nn.Linear):
            product = feed_forward(x, first.weight, first.bias, second.weight, self.layer.is_int8)
            return product, second.bias
        return self._product_and_bias(second, ops.bias_gelu(*self._product_and_bias(first, x)))

    def _project(self, parts: Sequence[nn.Module], x: Tensor) -> Tensor:
        """The parts' outputs side by side."""
        plain = [part for part in parts if isinstance(part, nn.Linear)]
        if len(plain) == len(parts):
            return linear(x, [p.weight for p in plain], [p.bias for p in plain], self.layer.is_int8)
        outputs = [self._project([p], x) if p in plain else self._adapted(p, x) for p in parts]
        return torch.cat(outputs, 1)

    def _product_and_bias(self, dense: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(dense, nn.Linear):
            return linear(x, [dense.weight], int8=self.layer.is_int8), dense.bias
        return self._adapted(dense, x), torch.zeros_like(dense.bias)

    def _adapted(self, lora: Any, x: Tensor) -> Tensor:
        """A part that is not an `nn.Linear` is LoRA's wrapper of one, and is called."""
        if not self.layer.is_int8:
            return lora(x)
        warn_fallback(
            "the linear layers that LoRA wraps multiply in floating point, and not in int8"
        )
        return lora(x.to(lora.weight.dtype))


class _Joined(Dense):
    """Prepares all the layer's weights at once, as on a GPU launches decide the speed."""

    def __init__(self, layer: Layer, groups: joining.Groups, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.qkv, self.qkv_bias, self.output, self.first, self.second = joining.join(groups, dtype)

    def query_key_value(self, x: Tensor) -> Tensor:
        return F.linear(x, self.qkv, self.qkv_bias)

    def attention_output(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return F.linear(x, self.output), self.layer.attention_branch.dense.bias

    def feed_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.bias_gelu(F.linear(x, self.first), self.layer.expansion.bias)
        return F.linear(hidden, self.second), self.layer.feed_forward_branch.dense.bias


def of(layer: Layer, x: Tensor) -> Dense:
    if not x.is_cuda or layer.is_int8:
        return Dense(layer)
    projections = layer.query_key_value
    others = layer.attention_branch.dense, layer.expansion, layer.feed_forward_branch.dense
    if not all(isinstance(part, nn.Linear) for part in (*projections, *others)):
        return Dense(layer)
    groups: list[list[Tensor]] = [[x.weight for x in projections], [x.bias for x in projections]]
    groups += [[part.weight] for part in others]
    tensors = [tensor for group in groups for tensor in group]
    if not joining.can_join(tensors):
        return Dense(layer)
    dtype = tensors[0].dtype
    if torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    return _Joined(layer, groups, dtype)
