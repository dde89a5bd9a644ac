"""Why the packed path would not give transformers' results for a model, where it would not.

That path reads weights and calls no submodule but LoRA's, so it would skip any other silently.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from minbert_fast.encoder import family, packed
from minbert_fast.errors import warn_fallback
from minbert_fast.ops.norm_module import FusedLayerNorm

_WITH_BIAS = (nn.Linear, nn.LayerNorm, FusedLayerNorm)
_LEAVES = {*_WITH_BIAS, nn.Embedding, nn.Dropout, nn.ModuleList}
_GELU = transformers.activations.GELUActivation
_TENSORS = (nn.Parameter, Tensor, FakeTensor)
_ATTENTIONS = ("eager", "sdpa", "flash_attention", "flex_attention")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# transformers' own, which record outputs for its forward and prepare for its checkpointing.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_LORA = "peft.tuners.lora.layer", "Linear"


def warn_of_stock(reason: str) -> None:
    warn_fallback(f"the encoder is using transformers' padded computation, because {reason}")


def model_reason(bert: Any) -> str | None:
    config = bert.config
    if not (attention := config._attn_implementation or "eager").startswith(_ATTENTIONS):
        return f"its attention is {attention}"
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        return "every module has a hook"
    return (
        packed.unsupported_reason(config)
        or _module_reason("embeddings", bert.embeddings)
        or _module_reason("encoder", bert.encoder)
    )


def is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(
        getattr(hook, "__name__", "") not in _HARMLESS_HOOKS
        or not hook.__module__.startswith("transformers.")
        for hooks in _HOOKS
        for hook in getattr(module, hooks).values()
    )


def is_traced_whole() -> bool:
    """A trace with no breaks would fix one batch's lengths, or fail at reading them."""
    if torch.compiler.is_dynamo_compiling():
        return _forbids_graph_breaks()
    if is_traced := torch.compiler.is_exporting() or torch.jit.is_tracing():
        warn_of_stock("it is being traced for export")
    return is_traced


@torch.compiler.assume_constant_result
def _forbids_graph_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if forbids := InstructionTranslator.current_tx().one_graph:
        warn_of_stock("fullgraph=True forbids reading the mask")
    return forbids


def _module_reason(name: str, module: Any) -> str | None:
    kind = type(module)
    if (kind.__module__, kind.__name__) == _LORA:
        return _adapter_reason(name, module)
    if kind not in _LEAVES and kind is not _GELU and kind.__module__ not in family.SOURCE_MODULES:
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    if is_hooked(module):
        return f"{name} has a hook"
    if kind in _WITH_BIAS and module.bias is None:
        return f"{name} has no bias"
    if kind is nn.Embedding and (module.sparse or module.max_norm or module.scale_grad_by_freq):
        return f"{name} sets sparse, max_norm or scale_grad_by_freq"
    if (weight := module._parameters.get("weight")) is not None and type(weight) not in _TENSORS:
        return f"{name}.weight is a {type(weight).__name__}"
    for child_name, child in module._modules.items():
        if reason := _module_reason(f"{name}.{child_name}", child):
            return reason
    return None


def _adapter_reason(name: str, adapter: Any) -> str | None:
    """LoRA and DoRA treat each token by itself, so they can be called on packed tokens."""
    for variant in getattr(adapter, "lora_variant", {}).values():
        if (kind := type(variant).__name__) != "DoraLinearVariant":
            return f"{name} uses PEFT's {kind}"
    if any(map(is_hooked, adapter.modules())):
        return f"{name} has a hook"
    return _module_reason(f"{name}.base_layer", adapter.base_layer)
