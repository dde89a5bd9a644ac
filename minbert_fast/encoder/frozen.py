"""An encoder for prediction on a CPU. Its weights are packed once, and each layer is one call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.encoder import embedding
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.families.views import Embeddings, Encoder, Layer
from minbert_fast.ops import abi, backend, memory, modes
from minbert_fast.ops.cpu import units
from minbert_fast.ops.cpu.frozen import Packed, Tables, Weights
from minbert_fast.ops.dropout import Drawn
from minbert_fast.ops.native import array, pointer

_NO_WINDOW = 2**30


def obstacle(encoder: Encoder, precision: torch.dtype) -> str | None:
    """Why its weights cannot be packed, if they cannot."""
    device = encoder.words.weight.device
    if device.type != "cpu":
        return f"the model is on {device.type}"
    if (name := backend.choose(device).name) != backend.CPU:
        return f"the {name} back end is running"
    if precision not in units.UNITS or units.for_frozen_weights(precision) is None:
        return f"we have no product in {str(precision).removeprefix('torch.')} for this processor"
    if encoder.holders:
        return "the ranks share the weights out"
    for parts in (parts for layer in encoder.layers for parts in _linear_maps(layer)):
        if not all(isinstance(part, nn.Linear) for part in parts):
            return "LoRA wraps its layers; merge them first"
        for weight in (part.weight for part in parts):
            if not modes.is_plain(weight):
                return f"a weight is {modes.describe(weight)}"
            if weight.dtype not in backend.DTYPES["cpu"]:
                return f"a weight is {weight.dtype}"
    return None if shapes_fit(encoder) else "its weights' shapes do not fit each other"


def shapes_fit(encoder: Encoder) -> bool:
    """The kernel checks nothing."""
    own = encoder.embeddings
    tables = [x.weight for x in (own.words, own.positions, own.types) if x is not None]
    table_width = len(own.norm.weight)
    width = len(own.projection.weight) if own.projection else table_width
    maps = [(own.projection, width, table_width)] if own.projection else []
    norms = [encoder.final_norm]
    for layer in encoder.layers:
        parts, (output,), (expansion,), (contraction,) = _linear_maps(layer)
        heads, inner = output.weight.shape[1], contraction.weight.shape[1]
        if heads % layer.attention.head_size or not heads or not inner:
            return False
        maps += [(part, 3 * heads // len(parts), width) for part in parts]
        maps += [(output, width, heads), (contraction, width, inner)]
        maps.append((expansion, inner if layer.gate_dropout is None else 2 * inner, width))
        norms += [layer.attention_branch.norm, layer.feed_forward_branch.norm]
    return (
        all(table.shape[1] == table_width for table in tables)
        and all(_has_shape(linear, outputs, inputs) for linear, outputs, inputs in maps)
        and all(_has_shape(each, width) for each in norms if each)
    )


def _has_shape(module: nn.Linear | nn.LayerNorm, *shape: int) -> bool:
    return module.weight.shape == shape and (module.bias is None or module.bias.shape == shape[:1])


class FrozenEncoder:
    """Several threads may call it at once. Its layers' weights are copies."""

    def __init__(self, encoder: Encoder, precision: torch.dtype) -> None:
        unit = units.for_frozen_weights(precision)
        assert unit is not None
        self.encoder, self.precision = encoder, precision
        self._packed = Packed(unit, precision, list(_weights(encoder)))
        self._layers = [self._layer(index) for index in range(len(encoder.layers))]
        self._tables = _tables(encoder.embeddings)
        # For each token: Q, K, V, the context, and two numbers for each head.
        self._workspace = max(
            4 * x.attention_output.inputs + 2 * x.attention_output.inputs // x.head_size
            for x in self._layers
        )

    def encode(
        self, tokens: PackedTokens, rows: Tensor | None, view: Encoder | None = None
    ) -> Tensor:
        """As `packed.encode`, for tokens with no onlookers. A newer `view` gives the tables."""
        encoder, packing = view or self.encoder, tokens.packing
        columns = tokens.ids, tokens.types, tokens.positions
        embedded = self._tables.embed(columns) if self._tables and not view else None
        if embedded is None:
            embedded = embedding.embed(encoder.embeddings, *columns, None, Drawn(0.0, None))
        states = embedded.float().contiguous()
        out = states if rows is None else states.new_empty(len(rows), states.shape[1])
        if not out.numel():
            return out.to(embedded.dtype)
        workspace = memory.empty(states, (len(states), self._workspace))
        batch = abi.FrozenBatch(
            offsets=pointer(packing.offsets, torch.int64),
            sequences=len(packing),
            states=pointer(states),
            workspace=pointer(workspace),
            threads=torch.get_num_threads(),
        )
        if encoder.relative_bias is not None:
            bias = embedding.bias_by_distance(encoder.relative_bias, packing.max_length)
            batch.bias = abi.ByDistance(pointer(bias), bias.shape[1])
        turns = {
            name: embedding.cosines_and_sines(rotation, tokens.positions)
            for name, rotation in (encoder.rotations or {}).items()
        }
        for layer, own in zip(self._layers, encoder.layers, strict=True):
            rotation = own.attention.rotation
            batch.cosines, batch.sines = map(pointer, turns[rotation] if rotation else (None, None))
            if rows is not None and layer is self._layers[-1]:
                rows = _within(rows, len(states))
                batch.wanted, batch.wanted_count = pointer(rows, torch.int64), len(rows)
                batch.out = pointer(out)
            self._packed.run(layer, batch)
        return out.to(embedded.dtype)

    def _norm(self, norm: nn.LayerNorm | None) -> Any:
        if norm is None:
            return abi.Norm()
        return abi.Norm(*(array(self._packed.keep(x)) for x in (norm.weight, norm.bias)), norm.eps)

    def _layer(self, index: int) -> Any:
        layer = self.encoder.layers[index]
        last = self.encoder.final_norm if index + 1 == len(self.encoder.layers) else None
        norms = map(self._norm, (layer.attention_branch.norm, layer.feed_forward_branch.norm, last))
        window = layer.attention.window
        return abi.FrozenLayer(
            *self._packed.linears[4 * index : 4 * index + 4],
            *norms,
            abi.Window(_NO_WINDOW if window is None else window),
            layer.attention.head_size,
            abi.ACTIVATIONS.index(layer.activation),
            layer.is_pre_norm,
            layer.gate_dropout is not None,
        )


def copied_modules(encoder: Encoder) -> Iterator[nn.Module]:
    for layer in encoder.layers:
        yield from (part for parts in _linear_maps(layer) for part in parts)
        yield from filter(None, (layer.attention_branch.norm, layer.feed_forward_branch.norm))
    yield from filter(None, [encoder.final_norm])


def _tables(own: Embeddings) -> Tables | None:
    if own.projection or own.positions is None or own.norm.bias is None:
        return None
    weight, bias = own.norm.weight, own.norm.bias
    types = torch.zeros_like(weight)[None] if own.types is None else own.types.weight
    tables = own.words.weight, types, own.positions.weight
    tensors = *tables, weight, bias
    fit = all(modes.is_plain(x) and x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
    return Tables(tables, weight, bias, own.norm.eps) if fit else None


def _within(rows: Tensor, tokens: int) -> Tensor:
    """The kernel checks nothing."""
    lowest, highest = rows.aminmax()
    if lowest < 0 or highest >= tokens:
        raise IndexError(f"rows {lowest} to {highest} are wanted, of {tokens} tokens")
    return rows.long().contiguous()


def _linear_maps(layer: Layer) -> tuple[tuple[nn.Linear, ...], ...]:
    others = layer.attention_branch.dense, layer.expansion, layer.feed_forward_branch.dense
    return layer.query_key_value, *((each,) for each in others)


def _weights(encoder: Encoder) -> Iterator[Weights]:
    before = None if encoder.embeddings.projection else encoder.embeddings.norm
    for layer in encoder.layers:
        first, second = layer.attention_branch.norm, layer.feed_forward_branch.norm
        norms = (first, None, second, None) if layer.is_pre_norm else (before, None, first, None)
        for parts, source in zip(_linear_maps(layer), norms, strict=True):
            biases: list[Tensor] = [part.bias for part in parts if part.bias is not None]
            bias = torch.cat(biases) if biases else None
            yield Weights([x.weight for x in parts], bias, source.weight if source else None)
        before = second
