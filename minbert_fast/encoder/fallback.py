"""Why a call of an encoder takes transformers' own computation, where it does."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.encoder import structure
from minbert_fast.errors import warn_fallback
from minbert_fast.families.family import Family
from minbert_fast.families.views import Encoder
from minbert_fast.ops import modes, torch_internals

# The rest of these leave an encoder's result as it is.
_KNOWN = {"output_attentions", "output_hidden_states", "return_dict"}
_KNOWN |= {"use_cache", "num_items_in_batch"}
_KNOWN |= {"token_type_ids"}  # An option only where the model has no use for them.


def warn_of_stock(reason: str) -> None:
    warn_fallback(f"the encoder is using transformers' padded computation, because {reason}")


def option(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model.config, name) if value is None else value


def is_traced_whole() -> bool:
    """A trace with no breaks would fix one batch's lengths, or fail at reading them."""
    if torch.compiler.is_dynamo_compiling():
        return _forbids_graph_breaks()
    if reason := modes.tracer_reason():
        warn_of_stock(reason)
    return reason is not None


@torch_internals.constant_result
def _forbids_graph_breaks() -> bool:
    if forbids := torch_internals.forbids_graph_breaks():
        warn_of_stock("fullgraph=True forbids reading the mask")
    return forbids


def call_reason(
    family: Family,
    model: Any,
    inputs: Iterable[Tensor | None],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> str | None:
    """All that can be told without reading a tensor's values."""
    return (
        modes.transform_reason()
        or _input_reason(inputs)
        or family.unsupported(model.config)
        or structure.unrecognised(family, model)
        or _argument_reason(model, args, kwargs)
    )


def batch_reason(
    model: Any, real: Tensor, shape: torch.Size, unmasked_positions: Tensor | None
) -> str | None:
    if real.shape != shape:
        return "the attention mask is not [batch, length]"
    if not shape.numel():
        return "the batch is empty"
    if unmasked_positions is not None and (unmasked_positions.diff() != 1).any():
        return "position_ids jump and there is no mask, which can mark sequences packed in a row"
    if model.config._attn_implementation != "sdpa" and not real.any(1).all():
        return "a row is all padding, which each kind of attention treats in its own way"
    return None


def distance_reason(encoder: Encoder, real: Tensor, read: Tensor) -> str | None:
    """Where attention goes by how far apart two tokens are. `read` marks the onlookers."""
    window = encoder.window
    if window is None and encoder.relative_bias is None:
        return None
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        return "a row has padding between its tokens, which its attention counts as distance"
    if window is None or encoder.module.config._attn_implementation == "sdpa":
        return None
    sees_a_token = F.max_pool1d(real.float(), 2 * window + 1, 1, window) > 0
    if (read & ~sees_a_token).any():
        return (
            "a padded position that is read has no token in its window, which each kind of "
            "attention treats in its own way"
        )
    return None


def _input_reason(inputs: Iterable[Tensor | None]) -> str | None:
    for each in inputs:
        if each is not None and not modes.is_plain(each):
            return f"an input is {modes.describe(each)}"
    return None


def _argument_reason(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if option(model, kwargs, "output_attentions"):
        return "output_attentions is set"
    if not isinstance(option(model, kwargs, "output_hidden_states"), bool | None):
        return "output_hidden_states names layers"
    for name, value in kwargs.items():
        if value is not None and name not in _KNOWN:
            return f"{name} is given"
    if any(value is not None for value in args):
        return "a decoder's arguments or an option are given by position"
    return None
