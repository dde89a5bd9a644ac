"""Fused kernels over packed tokens. Each op is differentiable, and picks its own back end."""

from minbert_fast.ops._activation import bias_gelu
from minbert_fast.ops._attention import attention
from minbert_fast.ops._embedding import embedding_layer_norm
from minbert_fast.ops._layer_norm import add_layer_norm, layer_norm
from minbert_fast.ops.packing import Packing

__all__ = [
    "Packing",
    "add_layer_norm",
    "attention",
    "bias_gelu",
    "embedding_layer_norm",
    "layer_norm",
]
