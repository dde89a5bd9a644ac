"""`BertModel`, and loading an encoder with none of its tensors left random."""

from collections.abc import Callable
from typing import Any

import transformers

from minbert_fast import families
from minbert_fast.encoder import padded
from minbert_fast.errors import InputError

_ABSENT = object()


class BertModel(transformers.BertModel):
    """transformers' BERT, with the same weights and results, that spends nothing on padding.

    Whatever the packed path cannot do takes the stock computation, with one warning that gives the
    reason.
    """

    exact_padding = False
    """Computes hidden states at padded positions, which past the first column are otherwise 0."""

    graph_replay: bool | None = None
    """Runs the embeddings and the layers as CUDA graphs. None does so where it is likely to pay."""

    forward = padded.replacing(transformers.BertModel)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any = _ABSENT, *args: Any, **kwargs: Any
    ) -> Any:
        """As in transformers, but a checkpoint that lacks an encoder tensor is an error.

        The first argument may also be given as `name`.
        """
        name = pretrained_model_name_or_path
        if name is _ABSENT and (name := kwargs.pop("name", _ABSENT)) is _ABSENT:
            raise TypeError("from_pretrained needs pretrained_model_name_or_path")
        return load_whole(super().from_pretrained, name, *args, **kwargs)


def load_whole(from_pretrained: Callable[..., Any], name: Any, /, *args: Any, **kwargs: Any) -> Any:
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = from_pretrained(name, *args, output_loading_info=True, **kwargs)
    # Checkpoints of token-level tasks have no pooler, and a subclass may add a head; transformers
    # reports those.
    parts = {name for name, _ in model.named_children()} - {"pooler"}
    if isinstance(model, BertModel):
        parts &= set(families.of_class(BertModel).parts)
    if missing := sorted(key for key in info["missing_keys"] if key.partition(".")[0] in parts):
        raise InputError(
            f"{name} lacks {len(missing)} of the encoder's tensors, such as {missing[0]}; "
            "they would be random"
        )
    return (model, info) if wants_info else model
