"""All that the packed path reads of an encoder, to tell whether a recorded pass still holds."""

import copy
from collections.abc import Hashable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.families.views import Encoder, rate_of
from minbert_fast.ops import torch_internals

_WITH_WEIGHTS = nn.Linear, nn.LayerNorm, nn.Embedding
_PLAIN = {nn.Parameter, NoneType}


class Snapshot:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        parts = _parts(encoder)
        self._rates = {x: rate_of(x) for x in parts if isinstance(x, nn.Dropout)}
        owners = [x for x in parts if isinstance(x, _WITH_WEIGHTS)]
        slots: list[Any] = [
            x for own in owners for x in torch_internals.parameters_of(own).values()
        ]
        self.unfit_reason: str | None = None
        if not all(isinstance(x, (*_WITH_WEIGHTS, nn.Dropout)) for x in parts):
            self.unfit_reason = "the model has adapters"
        elif any("weight" in vars(x) for x in owners) or not _PLAIN.issuperset(map(type, slots)):
            self.unfit_reason = "a wrapper such as DataParallel stands in for the weights"
            slots = []
        # Tied weights count once.
        self.weights: list[Tensor] = list({id(x): x for x in slots if x is not None}.values())
        self.learnt = [x for x in self.weights if x.requires_grad and torch.is_grad_enabled()]
        rotations = (encoder.rotations or {}).items()
        self.memory: Hashable = (
            *(None if x is None else (x.data_ptr(), x.dtype, x.shape, x.stride()) for x in slots),
            *((name, x.frequencies.data_ptr(), x.frequencies.dtype) for name, x in rotations),
        )
        self.settings: Hashable = (
            tuple(x.requires_grad for x in self.weights) if self.learnt else None,
            *self._rates.values(),
            *((vars(x).get("eps"), vars(x).get("padding_idx")) for x in owners),
            *((*x.attention[1:], x.activation) for x in encoder.layers),
            *(x.scale for _, x in rotations),
        )

    def with_stand_ins(self, stand_ins: Sequence[Tensor]) -> Encoder:
        """The encoder as it was, with these in place of the `learnt` weights."""
        replaced = dict(zip(map(id, self.learnt), stand_ins, strict=True))

        def twin(part: Any) -> Any:
            if isinstance(part, tuple):
                return getattr(part, "_make", tuple)(map(twin, part))
            if isinstance(part, nn.Dropout):
                return nn.Dropout(self._rates[part])
            if not isinstance(part, _WITH_WEIGHTS):
                return part
            own = copy.copy(part)
            for name, weight in torch_internals.parameters_of(part).items():
                if weight is not None:
                    vars(own)[name] = replaced.get(id(weight), weight.detach())
            return own

        return twin(self._encoder._replace(pooler=None))


def _parts(encoder: Encoder) -> list[nn.Module]:
    bias = encoder.relative_bias
    parts = [*encoder.embeddings, encoder.final_norm, bias.table if bias else None]
    for layer in encoder.layers:
        parts += *layer.query_key_value, *layer.attention_branch
        parts += layer.expansion, layer.gate_dropout, *layer.feed_forward_branch
    return [part for part in parts if part is not None]
