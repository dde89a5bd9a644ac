"""`BertModel`: takes and returns padded batches as transformers does, and computes packed ones."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.bert import modeling_bert

from minbert_fast import ops
from minbert_fast.encoder import graphs, packed
from minbert_fast.errors import InputError, warn_fallback

_STOCK_LEAVES = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.ModuleList)
_STOCK_MODULES = (modeling_bert.__name__, transformers.activations.__name__)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Arguments that leave an encoder's result as it is.
_IGNORED = {"use_cache", "num_items_in_batch"}


class BertModel(transformers.BertModel):
    """transformers' BERT, with the same weights and results, that spends nothing on padding.

    Hidden states at padded positions are zero. Whatever the packed path cannot do takes the stock
    computation, with one warning that gives the reason.
    """

    graph_replay = False
    """Runs the embeddings and the layers as CUDA graphs."""

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but a checkpoint that lacks an encoder tensor is an error."""
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        # Checkpoints of token-level tasks have no pooler; transformers reports that.
        if missing := sorted(key for key in info["missing_keys"] if not key.startswith("pooler.")):
            raise InputError(
                f"{name} lacks {len(missing)} of the encoder's tensors, such as {missing[0]}; "
                "they would be random"
            )
        return (model, info) if wants_info else model

    def forward(
        self,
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
        if given is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if given.dim() != (2 if inputs_embeds is None else 3):
            raise ValueError(f"expected a batch of sequences; got shape {list(given.shape)}")
        shape = given.shape[:2]
        # The one wait for the device: the packed length decides every later shape.
        mask = torch.ones(shape) if attention_mask is None else attention_mask.cpu()
        if reason := self._stock_reason(mask, shape, args, kwargs):
            warn_fallback(f"BertModel is using transformers' padded computation, because {reason}")
            return super().forward(*inputs, *args, **kwargs)

        real = mask != 0
        index = real.flatten().nonzero().squeeze(1).to(given.device, non_blocking=True)

        def pack(values: Tensor) -> Tensor:
            return values.expand(shape).flatten()[index]

        columns = index % shape[1]
        tokens = packed.PackedTokens(
            ids=pack(given) if inputs_embeds is None else index,
            types=torch.zeros_like(index) if token_type_ids is None else pack(token_type_ids),
            positions=columns if position_ids is None else pack(position_ids),
            packing=ops.Packing(real.sum(1).tolist(), given.device),
        )

        def pad(rows: Tensor) -> Tensor:
            padded = rows.new_zeros(shape.numel(), rows.shape[1])
            return padded.index_copy_(0, index, rows).unflatten(0, shape)

        keep_states, states = self._option(kwargs, "output_hidden_states"), []
        if inputs_embeds is None and not keep_states:
            x = graphs.encode(self, tokens)
        else:
            if self.graph_replay:
                warn_fallback("graph_replay has no effect with inputs_embeds or hidden states")
            words = None if inputs_embeds is None else inputs_embeds.flatten(0, 1)
            x = packed.embed(self.embeddings, tokens, words)
            for layer in self.encoder.layer:
                if keep_states:
                    states.append(pad(x))
                x = packed.run_layer(layer, x, tokens.packing)
        last = pad(x)
        output = BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=last,
            pooler_output=None if self.pooler is None else self.pooler(last),
            hidden_states=(*states, last) if keep_states else None,
        )
        return output if self._option(kwargs, "return_dict") else output.to_tuple()

    def _option(self, kwargs: dict[str, Any], name: str) -> Any:
        value = kwargs.get(name)
        return getattr(self.config, name) if value is None else value

    def _stock_reason(
        self, mask: Tensor, shape: torch.Size, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        if self._option(kwargs, "output_attentions"):
            return "output_attentions is set"
        if not isinstance(kwargs.get("output_hidden_states"), bool | None):
            return "output_hidden_states names layers"
        handled = {"output_attentions", "output_hidden_states", "return_dict", *_IGNORED}
        for name, value in kwargs.items():
            if value is not None and name not in handled:
                return f"{name} is given"
        if any(value is not None for value in args):
            return "a decoder's arguments are given"
        if mask.shape != shape:
            return "the attention mask is not [batch, length]"
        if self.pooler is not None and (mask.any(1) & (mask[:, 0] == 0)).any():
            return "the pooler reads the first position, and that is padding"
        return packed.unsupported_reason(self.config) or self._customised_module()

    def _customised_module(self) -> str | None:
        """The packed path reads weights and calls no submodule, so it would skip these silently."""
        for root in ("embeddings", "encoder"):
            for name, module in getattr(self, root).named_modules(prefix=root):
                kind = type(module)
                if kind not in _STOCK_LEAVES and kind.__module__ not in _STOCK_MODULES:
                    return f"{name} is a {kind.__module__}.{kind.__name__}"
                if "forward" in vars(module) or any(
                    _is_foreign(hook)
                    for hooks in _HOOKS
                    for hook in getattr(module, hooks).values()
                ):
                    return f"{name} has a hook"
        return None


def _is_foreign(hook: Any) -> bool:
    # transformers' own hooks record outputs for its forward, or prepare for its checkpointing.
    return not getattr(hook, "__module__", "").startswith("transformers.")
