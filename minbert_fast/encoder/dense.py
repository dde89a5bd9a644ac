"""A layer's linear maps. Two of them leave their bias for the next kernel to add."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast.errors import warn_fallback
from minbert_fast.families.views import Layer
from minbert_fast.ops import joining
from minbert_fast.ops._activation import bias_activation, gate
from minbert_fast.ops._linear import feed_forward, linear
from minbert_fast.ops._recomputed import linear_after
from minbert_fast.ops.dropout import Drawn

Unbiased = tuple[Tensor, Tensor | None]  # A product, and the bias that it still lacks.


class Deferred(NamedTuple):
    """step(*inputs). It is cheap, so a map may compute it twice rather than keep it."""

    step: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


Input = Tensor | Deferred


def computed(x: Input) -> Tensor:
    return x.step(*x.inputs) if isinstance(x, Deferred) else x


def project(parts: Sequence[nn.Module], x: Input, is_int8: bool = False) -> Tensor:
    """The outputs of linear layers, side by side."""
    plain = [part for part in parts if isinstance(part, nn.Linear)]
    if len(plain) < len(parts):
        x = computed(x)
        outputs = [
            project([p], x, is_int8) if p in plain else _adapted(p, x, is_int8) for p in parts
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    weights, biases = [p.weight for p in plain], _biases(plain)
    if isinstance(x, Deferred) and len(weights) == 1 and not biases:
        return linear_after(*x, weights[0], is_int8)
    return linear(computed(x), weights, biases, is_int8)


def _biases(parts: Sequence[nn.Linear]) -> list[Tensor]:
    return [part.bias for part in parts if part.bias is not None]


def _adapted(lora: Any, x: Tensor, is_int8: bool) -> Tensor:
    """A part that is not an `nn.Linear` is LoRA's wrapper of one, and is called."""
    if not is_int8:
        return lora(x)
    warn_fallback("the linear layers that LoRA wraps multiply in floating point, and not in int8")
    return lora(x.to(lora.weight.dtype))


class Dense:
    """Reads each weight where it lies."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def query_key_value(self, x: Input) -> Tensor:
        return project(self.layer.query_key_value, x, self.layer.is_int8)

    def attention_output(self, x: Tensor) -> Unbiased:
        return self._unbiased(self.layer.attention_branch.dense, x)

    def feed_forward(self, x: Input, gate_dropout: Drawn) -> Unbiased:
        layer = self.layer
        first, second = layer.expansion, layer.feed_forward_branch.dense
        if layer.gate_dropout is not None:
            product, bias = self._unbiased(first, x)
            gating = partial(gate, activation=layer.activation, dropout=gate_dropout)
            both = product if bias is None else product + bias.to(product.dtype)
            return self._unbiased(second, Deferred(gating, (both,)))
        if self._has_gelu_in_its_product():
            weights = first.weight, first.bias, second.weight
            return feed_forward(computed(x), *weights, layer.is_int8), second.bias
        product, bias = self._unbiased(first, x)
        assert bias is not None
        return self._unbiased(second, bias_activation(product, bias, layer.activation))

    def _has_gelu_in_its_product(self) -> bool:
        both = self.layer.expansion, self.layer.feed_forward_branch.dense
        return self.layer.activation == "gelu" and all(isinstance(x, nn.Linear) for x in both)

    def _unbiased(self, dense: nn.Linear, x: Input) -> Unbiased:
        if not isinstance(dense, nn.Linear):
            whole = _adapted(dense, computed(x), self.layer.is_int8)
            return whole, None if dense.bias is None else torch.zeros_like(dense.bias)
        if isinstance(x, Deferred):
            return linear_after(*x, dense.weight, self.layer.is_int8), dense.bias
        return linear(x, [dense.weight], int8=self.layer.is_int8), dense.bias


class _Joined(Dense):
    """Prepares all the layer's weights at once, as on a GPU launches decide the speed."""

    def __init__(self, layer: Layer, groups: joining.Groups, dtype: torch.dtype) -> None:
        super().__init__(layer)
        joined = joining.join(groups, dtype)
        self._weights = dict(zip(_single_maps(layer), joined[:3], strict=True))
        self._qkv = joined[3:]  # The weight, and any bias.

    def query_key_value(self, x: Input) -> Tensor:
        return F.linear(computed(x), *self._qkv)

    def _has_gelu_in_its_product(self) -> bool:
        return False

    def _unbiased(self, dense: nn.Linear, x: Input) -> Unbiased:
        return F.linear(computed(x), self._weights[dense]), dense.bias


def _single_maps(layer: Layer) -> tuple[nn.Linear, ...]:
    return layer.attention_branch.dense, layer.expansion, layer.feed_forward_branch.dense


def of(layer: Layer, x: Tensor) -> Dense:
    if not x.is_cuda or layer.is_int8:
        return Dense(layer)
    projections, others = layer.query_key_value, _single_maps(layer)
    if not all(isinstance(part, nn.Linear) for part in (*projections, *others)):
        return Dense(layer)
    groups: list[list[Tensor]] = [[part.weight] for part in others]
    groups.append([part.weight for part in projections])
    if biases := _biases(projections):
        groups.append(biases)
    tensors = [tensor for group in groups for tensor in group]
    if not joining.can_join(tensors):
        return Dense(layer)
    dtype = tensors[0].dtype
    if torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    return _Joined(layer, groups, dtype)
