"""transformers' call of an encoder, with padded batches in and out, computed on packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from minbert_fast import ops
from minbert_fast.encoder import fallback, graphs, packed, structure
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.errors import warn_fallback
from minbert_fast.families import family

# A keyword by which a stock head says what it reads: a mask of positions, or the module that takes
# the first token and nothing else.
READS = "_minbert_reads"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")


@dataclass(frozen=True)
class _Batch:
    tokens: packed.PackedTokens
    places: Tensor  # Of each token, in the flattened padded batch.
    first_tokens: Tensor | None  # Set where nothing else is read.


def replacing(stock_class: Any) -> Callable[..., Any]:
    """The `forward` of an encoder. It keeps the signature, which Trainer and others inspect."""

    @wraps(stock_class.forward, assigned=("__name__", "__doc__"))
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        given = input_ids if inputs_embeds is None else inputs_embeds
        reads = kwargs.pop(READS, None)
        if given is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if given.dim() != (2 if inputs_embeds is None else 3):
            raise ValueError(f"expected a batch of sequences; got shape {list(given.shape)}")
        # A wrapper, such as mixed precision's, can hold on to this method after `restore`.
        is_stock = type(self).forward is stock_class.forward or fallback.is_traced_whole()
        batch = None if is_stock else _pack(self, stock_class, inputs, reads, args, kwargs)
        if batch is None:
            if args:
                return stock_class.forward(self, *inputs, *args, **kwargs)
            named = {name: x for name, x in zip(_INPUTS, inputs, strict=True) if x is not None}
            return stock_class.forward(self, **named, **kwargs)
        keep_states = fallback.option(self, kwargs, "output_hidden_states")
        output = _run(self, batch, given.shape[:2], inputs_embeds, keep_states)
        return output if fallback.option(self, kwargs, "return_dict") else output.to_tuple()

    return forward


@torch.compiler.disable
def _pack(
    bert: Any,
    stock_class: type,
    inputs: tuple[Any, ...],
    reads: Tensor | nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Batch | None:
    """None, after a warning, where transformers must compute it."""
    ids, mask, types, positions, embeds = inputs
    given = ids if embeds is None else embeds
    shape, reason = given.shape[:2], fallback.call_reason(bert, inputs, args, kwargs)
    if not structure.is_shipped(stock_class):
        reason = f"{stock_class.__name__}'s code is patched"
    elif (given if mask is None else mask).is_meta:
        reason = "its inputs are on the meta device"
    if not reason:
        # The one wait for the device: the packed length decides every later shape.
        real = (
            torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
        )
        reason = fallback.batch_reason(bert, real, shape, positions if mask is None else None)
    if reason:
        fallback.warn_of_stock(reason)
        return None

    keeps_states = fallback.option(bert, kwargs, "output_hidden_states")
    only_first = not keeps_states and _reads_only_first_tokens(bert, reads)
    read = torch.full_like(real, bool(getattr(bert, "exact_padding", False)) and not only_first)
    read[:, 0] = True  # Poolers and sentence heads take it, even where it is padding.
    if isinstance(reads, Tensor):
        read |= reads.cpu().reshape(shape)
    read &= ~real
    order = torch.cat([each.flatten().nonzero().squeeze(1) for each in (real, read)])
    places = order.to(device := given.device, non_blocking=True)

    def pack(values: Tensor) -> Tensor:
        return values.expand(shape).flatten()[places]

    positions = pack(_default_positions(bert, given) if positions is None else positions)
    tokens = packed.PackedTokens(
        ids=pack(given) if embeds is None else places,
        types=_default_types(bert, positions) if types is None else pack(types),
        positions=positions,
        packing=ops.Packing(real.sum(1).tolist(), device),
        onlookers=Onlookers.after(real.sum(1), read.sum(1), device) if read.any() else None,
    )
    if not only_first:
        return _Batch(tokens, places, None)
    firsts = (order % shape[1] == 0).nonzero().squeeze(1)
    return _Batch(tokens, places, firsts[order[firsts].argsort()].to(device, non_blocking=True))


def _default_positions(bert: Any, given: Tensor) -> Tensor:
    embeddings, length = bert.embeddings, given.shape[1]
    # Only RoBERTa's have one. The config cannot tell: another model, such as DPR, lends its own.
    origin = getattr(embeddings, "padding_idx", None)
    if origin is None and length <= embeddings.position_ids.shape[1]:
        return embeddings.position_ids[:, :length]
    if origin is not None and given.dim() == 2:
        return embeddings.create_position_ids_from_input_ids(given, origin)
    return torch.arange(length, device=given.device) + (0 if origin is None else origin + 1)


def _default_types(bert: Any, positions: Tensor) -> Tensor:
    by_position = getattr(bert.embeddings, "token_type_ids", None)
    if by_position is None:
        return torch.zeros_like(positions)
    # A position that is out of range is left to the embedding, which names it.
    return by_position[0, positions.clamp(0, by_position.shape[1] - 1)]


def _reads_only_first_tokens(bert: Any, reader: Tensor | nn.Module | None) -> bool:
    if not isinstance(reader, nn.Module) or structure.is_hooked(bert):
        return False
    return all(
        type(each).__module__ in family.SOURCE_MODULES
        and structure.is_shipped(type(each))
        and not structure.is_hooked(each)
        for each in filter(None, (reader, bert.pooler))
    )


def _run(
    bert: Any, batch: _Batch, shape: torch.Size, inputs_embeds: Tensor | None, keep_states: bool
) -> Any:
    tokens, rows, states = batch.tokens, batch.first_tokens, []

    def pad(x: Tensor) -> Tensor:
        padded = x.new_zeros(shape[0] * shape[1], x.shape[1])
        return padded.index_copy_(0, batch.places, x).unflatten(0, shape)

    if inputs_embeds is None and not keep_states:
        x = graphs.encode(bert, tokens, rows)
    else:
        if getattr(bert, "graph_replay", False):
            warn_fallback("graph_replay has no effect with inputs_embeds or hidden states")
        words = None if inputs_embeds is None else inputs_embeds.flatten(0, 1)
        x = packed.embed(bert.embeddings, tokens, words)
        for layer in bert.encoder.layer:
            if keep_states:
                states.append(pad(x))
                # Through the returned tensor, so that a loss has a gradient with respect to it.
                x = states[-1].flatten(0, 1).index_select(0, batch.places)
            x = packed.run_layer(layer, x, tokens)
        x = x if rows is None else x.index_select(0, rows)
    last = pad(x) if rows is None else x[:, None]
    return BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=last,
        pooler_output=None if bert.pooler is None else bert.pooler(last),
        hidden_states=(*states, last) if keep_states else None,
    )
