"""transformers' call of an encoder, with padded batches in and out, computed on packed tokens."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import modeling_outputs

from minbert_fast import families, ops
from minbert_fast.encoder import fallback, graphs, packed, structure
from minbert_fast.encoder.onlookers import Onlookers
from minbert_fast.encoder.promise import PROMISE
from minbert_fast.errors import warn_fallback
from minbert_fast.families.views import Encoder

# What a stock head reads: a mask of positions, or else only the first token. Then these are the
# modules that it hands all the states to.
Reads = Tensor | tuple[nn.Module, ...] | None
READS = "_minbert_reads"  # The keyword by which it says so.
# In place of that, for a head that would drop the keyword.
reads_of_this_call: ContextVar[Reads] = ContextVar("reads", default=None)


class _Inputs(NamedTuple):
    input_ids: Tensor | None = None
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None

    def sequences(self) -> Tensor:
        """The ids, [batch, length], or the vectors that stand in for them."""
        ids, embeds = self.input_ids, self.inputs_embeds
        given = ids if embeds is None else embeds
        if given is None or (ids is not None and embeds is not None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if given.dim() != (2 if embeds is None else 3):
            raise ValueError(f"expected a batch of sequences; got shape {list(given.shape)}")
        return given


@dataclass(frozen=True)
class _Batch:
    encoder: Encoder
    tokens: packed.PackedTokens
    places: Tensor  # Of each token, in the flattened padded batch.
    first_tokens: Tensor | None  # Set where nothing else is read.


def replacing(stock_class: Any) -> Callable[..., Any]:
    """The `forward` of an encoder. It keeps the signature, which Trainer and others inspect."""
    family = families.of_class(stock_class)
    output_class, names = getattr(modeling_outputs, family.output_class), family.inputs

    @wraps(stock_class.forward, assigned=("__name__", "__doc__"))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reads = kwargs.pop(READS, None)
        by_keyword = {name: x for name, x in kwargs.items() if name in names}
        inputs = _Inputs(**dict(zip(names, args, strict=False)), **by_keyword)
        options = {name: x for name, x in kwargs.items() if name not in names}
        shape = inputs.sequences().shape[:2]
        # A wrapper, such as mixed precision's, can hold on to this method after `restore`.
        if type(self).forward is stock_class.forward or fallback.is_traced_whole():
            return stock_class.forward(self, *args, **kwargs)
        batch = _pack(self, stock_class, inputs, reads, args[len(names) :], options)
        if batch is None:
            return stock_class.forward(self, *args, **kwargs)
        keep_states = fallback.option(self, options, "output_hidden_states")
        output = output_class(**_run(batch, shape, inputs.inputs_embeds, keep_states))
        return output if fallback.option(self, options, "return_dict") else output.to_tuple()

    return forward


@torch.compiler.disable
def _pack(
    model: Any,
    stock_class: type,
    inputs: _Inputs,
    reads: Reads,
    more_args: tuple[Any, ...],
    options: dict[str, Any],
) -> _Batch | None:
    """None, after a warning, where transformers must compute it."""
    family, given = families.of_class(stock_class), inputs.sequences()
    _, mask, types, positions, embeds = inputs
    shape, reason = given.shape[:2], fallback.call_reason(family, model, inputs, more_args, options)
    if not structure.is_shipped(stock_class):
        reason = f"{stock_class.__name__}'s code is patched"
    elif not reason and (given if mask is None else mask).is_meta:
        reason = "its inputs are on the meta device"
    if not reason:
        # The one wait for the device: the packed length decides every later shape.
        real = (
            torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
        )
        reason = fallback.batch_reason(model, real, shape, positions if mask is None else None)
    if reason:
        fallback.warn_of_stock(reason)
        return None

    encoder = families.view(model)
    reads = reads_of_this_call.get() if reads is None else reads
    keeps_states = fallback.option(model, options, "output_hidden_states")
    only_first = not keeps_states and _reads_only_first_tokens(encoder, reads)
    read = torch.full_like(real, bool(getattr(model, "exact_padding", False)) and not only_first)
    read[:, 0] = True  # Poolers and sentence heads take it, even where it is padding.
    if isinstance(reads, Tensor):
        read |= reads.cpu().reshape(shape)
    read &= ~real
    if reason := fallback.distance_reason(encoder, real, read):
        fallback.warn_of_stock(reason)
        return None
    if positions is None and family.position_origin(model.config) is None:
        _check_length(encoder, real | read)
    order = torch.cat([each.flatten().nonzero().squeeze(1) for each in (real, read)])
    places = order.to(device := given.device, non_blocking=True)

    def pack(values: Tensor) -> Tensor:
        return values.expand(shape).flatten()[places]

    positions = pack(family.default_positions(model, given) if positions is None else positions)
    tokens = packed.PackedTokens(
        ids=pack(given) if embeds is None else places,
        types=family.default_types(model, positions) if types is None else pack(types),
        positions=positions,
        packing=ops.Packing(real.sum(1).tolist(), device),
        onlookers=Onlookers.after(real, read, device) if read.any() else None,
    )
    if not only_first:
        return _Batch(encoder, tokens, places, None)
    firsts = (order % shape[1] == 0).nonzero().squeeze(1)
    firsts = firsts[order[firsts].argsort()].to(device, non_blocking=True)
    return _Batch(encoder, tokens, places, firsts)


def _check_length(encoder: Encoder, is_used: Tensor) -> None:
    """On the host, as an assertion that fails on a GPU leaves that GPU unusable."""
    if encoder.embeddings.positions is None:
        return
    limit = len(encoder.embeddings.positions.weight)
    if is_used[:, limit:].any():
        raise IndexError(
            f"position id {int(is_used.any(0).nonzero()[-1])} is outside its table of {limit} "
            f"entries; cut the texts to {limit} tokens"
        )


def _reads_only_first_tokens(encoder: Encoder, readers: Reads) -> bool:
    if not isinstance(readers, tuple) or structure.is_hooked(encoder.module):
        return False
    return all(
        families.by_source(type(each).__module__)
        and structure.is_shipped(type(each))
        and not structure.is_hooked(each)
        for each in filter(None, (*readers, encoder.pooler))
    )


def _run(
    batch: _Batch, shape: torch.Size, inputs_embeds: Tensor | None, keep_states: bool
) -> dict[str, Any]:
    """The fields of transformers' output."""
    encoder, tokens, rows, states = batch.encoder, batch.tokens, batch.first_tokens, []

    def pad(x: Tensor) -> Tensor:
        padded = x.new_zeros(shape[0] * shape[1], x.shape[1])
        return padded.index_copy_(0, batch.places, x).unflatten(0, shape)

    def keep(x: Tensor) -> Tensor:
        states.append(pad(x))
        # Through the returned tensor, so that a loss has a gradient with respect to it.
        return states[-1].flatten(0, 1).index_select(0, batch.places)

    promise = getattr(encoder.module, PROMISE, None)
    if inputs_embeds is None and not keep_states:
        x = promise and promise.encode(encoder, tokens, rows)
        x = graphs.encode(encoder, tokens, rows) if x is None else x
    else:
        if promise:
            warn_fallback("frozen has no effect with inputs_embeds or hidden states")
        graphs.pass_over(encoder, "the call has inputs_embeds or asks for hidden states")
        words = None if inputs_embeds is None else inputs_embeds.flatten(0, 1)
        x = packed.encode(encoder, tokens, rows, words, keep if keep_states else None)
    last = pad(x) if rows is None else x[:, None]
    fields = {"last_hidden_state": last, "hidden_states": (*states, last) if keep_states else None}
    if encoder.pooler is not None:
        fields["pooler_output"] = encoder.pooler(last)
    return fields
