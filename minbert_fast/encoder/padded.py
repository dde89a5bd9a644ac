"""transformers' call of an encoder, with padded batches in and out, computed on packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from minbert_fast import ops
from minbert_fast.encoder import fallback, family, graphs, packed
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.errors import warn_fallback

# A keyword by which a stock head says what it reads: a mask of positions, or the module that takes
# the first token and nothing else.
READS = "_minbert_reads"
# The rest of these leave an encoder's result as it is.
_KNOWN = {"output_attentions", "output_hidden_states", "return_dict"}
_KNOWN |= {"use_cache", "num_items_in_batch"}


@dataclass(frozen=True)
class _Batch:
    tokens: packed.PackedTokens
    places: Tensor  # Of each token, in the flattened padded batch.
    first_tokens: Tensor | None  # Set where nothing else is read.


def replacing(stock_forward: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` of an encoder. It keeps the signature, which Trainer and others inspect."""

    @wraps(stock_forward, assigned=("__name__", "__doc__"))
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
        given, reads = (
            input_ids if inputs_embeds is None else inputs_embeds,
            kwargs.pop(READS, None),
        )
        if given is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if given.dim() != (2 if inputs_embeds is None else 3):
            raise ValueError(f"expected a batch of sequences; got shape {list(given.shape)}")
        # A wrapper, such as mixed precision's, can hold on to this method after `restore`.
        is_stock = type(self).forward is stock_forward or fallback.is_traced_whole()
        batch = None if is_stock else _pack(self, given, *inputs[1:4], reads, args, kwargs)
        if batch is None:
            return stock_forward(self, *inputs, *args, **kwargs)
        keep_states = _option(self, kwargs, "output_hidden_states")
        output = _run(self, batch, given.shape[:2], inputs_embeds, keep_states)
        return output if _option(self, kwargs, "return_dict") else output.to_tuple()

    return forward


def _option(bert: Any, kwargs: dict[str, Any], name: str) -> Any:
    value = kwargs.get(name)
    return getattr(bert.config, name) if value is None else value


@torch.compiler.disable
def _pack(
    bert: Any,
    given: Tensor,
    mask: Tensor | None,
    types: Tensor | None,
    positions: Tensor | None,
    reads: Tensor | nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Batch | None:
    """None, after a warning, where transformers must compute it."""
    shape, device = given.shape[:2], given.device
    # The one wait for the device: the packed length decides every later shape.
    real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    reason = fallback.model_reason(bert) or _argument_reason(bert, args, kwargs)
    if reason := reason or _batch_reason(bert, real, shape, positions if mask is None else None):
        fallback.warn_of_stock(reason)
        return None

    read = torch.full(shape, bool(getattr(bert, "exact_padding", False)))
    read[:, 0] = True  # Poolers and sentence heads take it, even where it is padding.
    if isinstance(reads, Tensor):
        read |= reads.cpu().reshape(shape)
    read &= ~real
    order = torch.cat([each.flatten().nonzero().squeeze(1) for each in (real, read)])
    places = order.to(device, non_blocking=True)

    def pack(values: Tensor) -> Tensor:
        return values.expand(shape).flatten()[places]

    if positions is None:
        positions = _default_positions(bert, given)
    tokens = packed.PackedTokens(
        ids=pack(given) if given.dim() == 2 else places,
        types=torch.zeros_like(places) if types is None else pack(types),
        positions=pack(positions),
        packing=ops.Packing(real.sum(1).tolist(), device),
        onlookers=Onlookers.after(real.sum(1), read.sum(1), device) if read.any() else None,
    )
    if not _reads_only_first_tokens(bert, reads) or _option(bert, kwargs, "output_hidden_states"):
        return _Batch(tokens, places, None)
    firsts = (order % shape[1] == 0).nonzero().squeeze(1)
    return _Batch(tokens, places, firsts[order[firsts].argsort()].to(device, non_blocking=True))


def _argument_reason(bert: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if _option(bert, kwargs, "output_attentions"):
        return "output_attentions is set"
    if not isinstance(_option(bert, kwargs, "output_hidden_states"), bool | None):
        return "output_hidden_states names layers"
    for name, value in kwargs.items():
        if value is not None and name not in _KNOWN:
            return f"{name} is given"
    if any(value is not None for value in args):
        return "a decoder's arguments are given"
    return None


def _batch_reason(
    bert: Any, real: Tensor, shape: torch.Size, unmasked_positions: Tensor | None
) -> str | None:
    if real.shape != shape:
        return "the attention mask is not [batch, length]"
    if not shape.numel():
        return "the batch is empty"
    if unmasked_positions is not None and (unmasked_positions.diff() != 1).any():
        return "position_ids jump and there is no mask, which can mark sequences packed in a row"
    if bert.config._attn_implementation != "sdpa" and not real.any(1).all():
        return "a row is all padding, which each kind of attention treats in its own way"
    return None


def _default_positions(bert: Any, given: Tensor) -> Tensor:
    # Only RoBERTa's have one. The config cannot tell: another model, such as DPR, lends its own.
    origin = getattr(bert.embeddings, "padding_idx", None)
    if origin is not None and given.dim() == 2:
        return bert.embeddings.create_position_ids_from_input_ids(given, origin)
    return torch.arange(given.shape[1], device=given.device) + (0 if origin is None else origin + 1)


def _reads_only_first_tokens(bert: Any, reader: Tensor | nn.Module | None) -> bool:
    return isinstance(reader, nn.Module) and not (
        fallback.is_hooked(bert)
        or any(
            fallback.is_hooked(each) or type(each).__module__ not in family.SOURCE_MODULES
            for each in filter(None, (reader, bert.pooler))
        )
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
