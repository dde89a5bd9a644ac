"""Lends a model's weights to DeepSpeed, which changes its model for good, without keeping them."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.encoder.grouped import IN_ONE_CALL
from minbert_fast.families.views import HOLDERS, Opaque
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.state import Named


class Loan:
    """Until `repay`, the lender's trainable parameters are empty. It keeps the frozen ones, which
    16 bits would round."""

    def __init__(
        self, lender: MultitaskModel, trainable: Collection[str], device: torch.device, stage: int
    ) -> None:
        self._lender, self._lent = lender, set(trainable)
        twins = {}
        for name, param in lender.named_parameters():
            # Loaded weights may be mapped from their file. ZeRO copies those that it partitions.
            if stage == 0 or name not in self._lent:
                param.data = param.data.clone()
            twins[id(param)] = nn.Parameter(param.data)
            if name in self._lent:
                param.data = param.new_empty(0)
        self.borrowed: MultitaskModel = copy.deepcopy(lender, twins).to(device)
        if stage == 3:
            _gather_a_layer_at_a_time(self.borrowed, device)

    def untrained(self) -> dict[str, Tensor]:
        self._copy_buffers_back()
        return {name: x for name, x in self._lender.state_dict().items() if name not in self._lent}

    def repay(self, weights: Named) -> None:
        self._copy_buffers_back()
        for name, weight in weights:
            # One rank's weights are views of a flat tensor, and safetensors refuses to save those.
            is_view = weight.nbytes != weight.untyped_storage().nbytes()
            self._lender.get_parameter(name).data = weight.to("cpu", copy=is_view)

    def _copy_buffers_back(self) -> None:
        """Those that have changed, such as a user's head's statistics. 16 bits round the others."""
        for name, buffer in self.borrowed.heads.named_buffers():
            own = self._lender.heads.get_buffer(name)
            if not own.to(buffer).equal(buffer):
                own.copy_(buffer)


class _Holder(nn.Module):
    def forward(self, *inputs: Tensor, function: Callable[..., Any]) -> Any:
        return function(*inputs)


def _gather_a_layer_at_a_time(model: MultitaskModel, device: torch.device) -> None:
    """Stage 3 gathers weights for as long as their module's call lasts. The packed path calls none
    of the encoder's modules, so each layer gets a stand-in to call."""
    zero, encoder = internals.import_deepspeed(device.type).zero, model.encoder
    if isinstance(encoder, Opaque):
        setattr(model.bert, IN_ONE_CALL, True)
        return
    holders = [_Holder() for _ in range(1 + len(encoder.layers))]
    for param, depth in encoder.depths().items():
        zero.register_external_parameter(holders[-depth], param)
    model.add_module("holders", nn.ModuleList(holders))
    setattr(model.bert, HOLDERS, tuple(holders))
