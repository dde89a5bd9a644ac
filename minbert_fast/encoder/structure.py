"""Recognises the module tree that the packed path computes.

That path reads weights and calls no submodule but LoRA's. So each must be the stock one, in its
stock place, with the code that it was shipped with.
"""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn

from minbert_fast.families import family
from minbert_fast.ops import modes
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops.norm_module import FusedLayerNorm

_GELU = transformers.activations.GELUActivation
_LINEAR, _NORM = (nn.Linear,), (nn.LayerNorm, FusedLayerNorm)
_WITH_BIAS = _LINEAR + _NORM
_OUTPUT = {"dense": _LINEAR, "LayerNorm": _NORM, "dropout": (nn.Dropout,)}
_TABLES = ("word_embeddings", "position_embeddings", "token_type_embeddings")
# Each part's children. A string is a part of the family's own, such as BertLayer for "Layer".
_CHILDREN: dict[str, dict[str, Any]] = {
    "Model": {"embeddings": "Embeddings", "encoder": "Encoder"},
    "Embeddings": dict.fromkeys(_TABLES, (nn.Embedding,))
    | {"LayerNorm": _NORM, "dropout": (nn.Dropout,)},
    "Encoder": {"layer": (nn.ModuleList,)},
    "Layer": {"attention": "Attention", "intermediate": "Intermediate", "output": "Output"},
    "Attention": {"self": "SelfAttention", "output": "SelfOutput"},
    "SelfAttention": {"query": _LINEAR, "key": _LINEAR, "value": _LINEAR, "dropout": (nn.Dropout,)},
    "SelfOutput": _OUTPUT,
    "Intermediate": {"dense": _LINEAR, "intermediate_act_fn": (_GELU,)},
    "Output": _OUTPUT,
}
_PART_OF = {prefix + part: part for prefix in family.FAMILIES.values() for part in _CHILDREN}
_ATTENTION_FUNCTIONS = {
    "sdpa": "sdpa_attention_forward",
    "flex_attention": "flex_attention_forward",
    **{f"flash_attention_{version}": "flash_attention_forward" for version in (2, 3, 4)},
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# transformers' own, which record outputs for its forward and prepare for its checkpointing.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_LORA = "peft.tuners.lora.layer", "Linear"


def unrecognised(bert: Any) -> str | None:
    """What the packed path would miss in that encoder, if anything."""
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        return "every module has a hook"
    if hasattr(bert, "_create_attention_masks") and is_patched(bert, "_create_attention_masks"):
        return "it makes its own attention masks"
    return _children_reason("", bert, _CHILDREN["Model"]) or _attention_reason(bert)


def is_hooked(module: nn.Module) -> bool:
    members = vars(module)
    for hooks in _HOOKS:
        for hook in members[hooks].values():
            is_harmless = getattr(hook, "__name__", "") in _HARMLESS_HOOKS
            if not (is_harmless and hook.__module__.startswith("transformers.")):
                return True
    return "forward" in members


def is_patched(module: nn.Module, method: str = "forward") -> bool:
    return method in vars(module) or not is_shipped(type(module), method)


def is_shipped(kind: type, method: str = "forward") -> bool:
    """Whether that method is still the one in the source of transformers, torch or this package."""
    return _is_shipped_method(kind, method, getattr(kind, method))


@torch.compiler.assume_constant_result
def stays_shipped(kind: type) -> bool:
    """`is_shipped`, for code that torch.compile traces."""
    return is_shipped(kind)


@cache
def _is_shipped_method(kind: type, method: str, function: Callable[..., Any]) -> bool:
    owner = next(each for each in kind.__mro__ if method in vars(each))
    is_known = owner.__module__.startswith(("transformers.", "torch.", "minbert_fast."))
    return is_known and _is_defined_as(function, owner.__module__, f"{owner.__name__}.{method}")


def _is_defined_as(function: Any, module: str, name: str) -> bool:
    """By its code, as `functools.wraps` gives a patch the original's name."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.startswith("transformers.") and hasattr(function, "__wrapped__"):
        return _is_defined_as(function.__wrapped__, module, name)
    return home.startswith(module) and function.__code__.co_qualname == name


def _children_reason(prefix: str, module: Any, expected: dict[str, Any]) -> str | None:
    for name, kinds in expected.items():
        child = module._modules[name] if name in module._modules else getattr(module, name, None)
        if reason := _module_reason(prefix + name, child, kinds):
            return reason
    return None


def _module_reason(name: str, module: Any, expected: str | tuple[type, ...]) -> str | None:
    kind = type(module)
    if isinstance(expected, str):
        is_stock = kind.__module__ in family.SOURCE_MODULES
        is_expected = is_stock and _PART_OF.get(kind.__name__) == expected
    else:
        is_expected = kind in expected
    if not is_expected:
        if expected is _LINEAR and (kind.__module__, kind.__name__) == _LORA:
            return _adapter_reason(name, module)
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    if kind is nn.ModuleList:
        layers = dict.fromkeys(module._modules, "Layer")
        return _children_reason(f"{name}.", module, layers) if layers else "it has no layers"
    if is_hooked(module):
        return f"{name} has a hook"
    if not is_shipped(kind) or (expected == "Layer" and is_patched(module, "feed_forward_chunk")):
        return f"{kind.__name__}'s code is patched"
    if isinstance(expected, str):
        return _children_reason(f"{name}.", module, _CHILDREN[expected])
    return _leaf_reason(name, module)


def _leaf_reason(name: str, module: Any) -> str | None:
    if type(module) is nn.Embedding:
        if module.sparse or module.max_norm or module.scale_grad_by_freq:
            return f"{name} sets sparse, max_norm or scale_grad_by_freq"
    elif type(module) in _WITH_BIAS and module.bias is None:
        return f"{name} has no bias"
    for key, tensor in module._parameters.items():
        if tensor is not None and not modes.is_plain(tensor):
            return f"{name}.{key} is {modes.describe(tensor)}"
    return None


def _adapter_reason(name: str, adapter: Any) -> str | None:
    """LoRA and DoRA treat each token by itself, so they can be called on packed tokens."""
    for variant in getattr(adapter, "lora_variant", {}).values():
        if (kind := type(variant).__name__) != "DoraLinearVariant":
            return f"{name} uses PEFT's {kind}"
    if any(map(is_hooked, adapter.modules())):
        return f"{name} has a hook"
    return _module_reason(f"{name}.base_layer", adapter.base_layer, _LINEAR)


def _attention_reason(bert: Any) -> str | None:
    functions = set()
    for index, layer in enumerate(bert.encoder.layer):
        attention = layer.attention.self
        config = attention.config
        if attention.is_causal or vars(config).get("is_causal"):
            return f"layer {index}'s attention is causal"
        if attention.attention_head_size > MAX_HEAD_SIZE:
            return f"its head size is above {MAX_HEAD_SIZE}"
        if not math.isclose(attention.scaling, attention.attention_head_size**-0.5):
            return f"layer {index}'s attention has its own scaling"
        functions.add((type(attention).__module__, config._attn_implementation or "eager"))
    for source, name in functions:
        if not _is_stock_attention(sys.modules[source], name):
            return f"its attention, {name}, is not transformers' own"
    return None


def _is_stock_attention(source: Any, name: str) -> bool:
    function = source.ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward)
    mask = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    expected = "eager_attention_forward" if name == "eager" else _ATTENTION_FUNCTIONS.get(name, "")
    mask_name = f"{name.rstrip('_234')}_mask"
    return _is_defined_as(function, "transformers.", expected) and _is_defined_as(
        mask, "transformers.masking_utils", mask_name
    )
