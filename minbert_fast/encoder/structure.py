"""Recognises the module tree that the packed path computes.

That path reads weights and calls no submodule but LoRA's. So each must be the stock one, in its
stock place, with the code that it was shipped with.
"""

import math
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import transformers
from torch import nn

from minbert_fast.families.family import Family, Leaf, Maybe, Part, Stack
from minbert_fast.families.views import ACTIVATIONS, Encoder
from minbert_fast.ops import modes, torch_internals
from minbert_fast.ops._attention import MAX_HEAD_SIZE
from minbert_fast.ops.norm_module import FusedLayerNorm

_CLASSES: dict[Leaf, tuple[type, ...]] = {
    Leaf.TABLE: (nn.Embedding,),
    Leaf.LINEAR: (nn.Linear,),
    Leaf.NORM: (nn.LayerNorm, FusedLayerNorm),
    Leaf.DROPOUT: (nn.Dropout,),
    Leaf.ACTIVATION: tuple(
        getattr(transformers.activations, name, None) or getattr(nn, name) for name in ACTIVATIONS
    ),
}
# The kernel that computes the same as each, among those that transformers fetches.
_HUB_GELUS = {
    "GELUActivation": "Gelu",
    "GELUTanh": "GeluTanh",
    "NewGELUActivation": "NewGELU",
    "FastGELUActivation": "FastGELU",
}
_ATTENTION_FUNCTIONS = {
    "sdpa": "sdpa_attention_forward",
    "flex_attention": "flex_attention_forward",
    **{f"flash_attention_{version}": "flash_attention_forward" for version in (2, 3, 4)},
}
# transformers' own, which record outputs for its forward and prepare for its checkpointing.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_LORA = "peft.tuners.lora.layer", "Linear"


def unrecognised(family: Family, model: nn.Module) -> str | None:
    """What the packed path would miss in that encoder, if anything."""
    if torch_internals.has_global_hooks():
        return "every module has a hook"
    if hasattr(model, "_create_attention_masks") and is_patched(model, "_create_attention_masks"):
        return "it makes its own attention masks"
    reason = _children_reason(family, "", model, family.tree[family.model_class])
    return reason or family.unrecognised(model) or _attention_reason(family.view(model))


def is_hooked(module: nn.Module) -> bool:
    for hook in torch_internals.hooks_of(module):
        is_harmless = getattr(hook, "__name__", "") in _HARMLESS_HOOKS
        if not (is_harmless and hook.__module__.startswith("transformers.")):
            return True
    return "forward" in vars(module) and not _has_hub_gelu(module)


def _has_hub_gelu(module: nn.Module) -> bool:
    """On a GPU, transformers gives each GELU a kernel from the Hub, which computes the same."""
    members, kernel = vars(module), _HUB_GELUS.get(type(module).__name__)
    return (
        type(module) in _CLASSES[Leaf.ACTIVATION]
        and getattr(members.get("_kernel_repo"), "layer_name", "") == kernel
        and getattr(members["forward"], "__qualname__", None) == f"{kernel}.forward"
    )


def is_patched(module: nn.Module, method: str = "forward") -> bool:
    return method in vars(module) or not is_shipped(type(module), method)


def is_shipped(kind: type, method: str = "forward") -> bool:
    """Whether that method is still the one in the source of transformers, torch or this package."""
    return _is_shipped_method(kind, method, getattr(kind, method))


@torch_internals.constant_result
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
    # transformers also wraps some of its methods with the package `kernels`.
    is_wrapper = home.startswith(("transformers.", "kernels."))
    # Its earlier releases put `torch.no_grad` around the angles, which have no gradient anyway.
    is_wrapper |= home == torch_internals.DECORATORS and name.endswith("RotaryEmbedding.forward")
    if is_wrapper and hasattr(function, "__wrapped__"):
        return _is_defined_as(function.__wrapped__, module, name)
    return home.startswith(module) and function.__code__.co_qualname == name


def _children_reason(
    family: Family, prefix: str, module: nn.Module, expected: Mapping[str, Part]
) -> str | None:
    children = torch_internals.children_of(module)
    for name, part in expected.items():
        child: Any = children[name] if name in children else getattr(module, name, None)
        if isinstance(part, Leaf):
            reason = _leaf_reason(family, prefix + name, child, part)
        elif isinstance(part, Maybe):
            reason = _maybe_reason(family, prefix + name, child, part.leaf)
        elif isinstance(part, Stack):
            reason = _stack_reason(family, prefix + name, child, part)
        else:
            reason = _part_reason(family, prefix + name, child, part)
        if reason:
            return reason
    return None


def _stack_reason(family: Family, name: str, module: nn.Module, stack: Stack) -> str | None:
    if type(module) is not nn.ModuleList:
        return _is_another_class(name, module)
    layers = dict.fromkeys(torch_internals.children_of(module), stack.layer_class)
    return _children_reason(family, f"{name}.", module, layers) if layers else "it has no layers"


def _part_reason(family: Family, name: str, module: nn.Module, part: str) -> str | None:
    if type(module).__name__ != part or type(module).__module__ != family.source:
        return _is_another_class(name, module)
    if part in family.helpers and is_patched(module, family.helpers[part]):
        return f"{part}'s code is patched"
    reason = _code_reason(name, module)
    return reason or _children_reason(family, f"{name}.", module, family.tree[part])


def _is_another_class(name: str, module: nn.Module) -> str:
    return f"{name} is a {type(module).__module__}.{type(module).__name__}"


def _code_reason(name: str, module: nn.Module) -> str | None:
    if is_hooked(module):
        return f"{name} has a hook"
    return None if is_shipped(type(module)) else f"{type(module).__name__}'s code is patched"


def _maybe_reason(family: Family, name: str, module: nn.Module | None, leaf: Leaf) -> str | None:
    if module is None:
        return None
    if type(module) is nn.Identity:
        return _code_reason(name, module)
    return _leaf_reason(family, name, module, leaf)


def _leaf_reason(family: Family, name: str, module: Any, leaf: Leaf) -> str | None:
    if (kind := type(module)) not in _CLASSES[leaf]:
        if leaf is Leaf.LINEAR and (kind.__module__, kind.__name__) == _LORA:
            return _adapter_reason(family, name, module)
        return _is_another_class(name, module)
    if reason := _code_reason(name, module):
        return reason
    if leaf is Leaf.TABLE and (module.max_norm or module.scale_grad_by_freq):
        return f"{name} sets max_norm or scale_grad_by_freq"
    if leaf is Leaf.TABLE and module.sparse and not module.weight.is_cpu:
        return f"{name} sets sparse, and is not on a CPU"
    if leaf is Leaf.NORM and module.weight is None:
        return f"{name} has no weight"
    if leaf in (Leaf.LINEAR, Leaf.NORM) and family.has_biases and module.bias is None:
        return f"{name} has no bias"
    for key, tensor in torch_internals.parameters_of(module).items():
        if tensor is not None and not modes.is_plain(tensor):
            return f"{name}.{key} is {modes.describe(tensor)}"
    return None


def _adapter_reason(family: Family, name: str, adapter: Any) -> str | None:
    """LoRA and DoRA treat each token by itself, so they can be called on packed tokens."""
    for variant in getattr(adapter, "lora_variant", {}).values():
        if (kind := type(variant).__name__) != "DoraLinearVariant":
            return f"{name} uses PEFT's {kind}"
    if any(map(is_hooked, adapter.modules())):
        return f"{name} has a hook"
    return _leaf_reason(family, f"{name}.base_layer", adapter.base_layer, Leaf.LINEAR)


def _attention_reason(encoder: Encoder) -> str | None:
    functions = set()
    for index, layer in enumerate(encoder.layers):
        attention, size = layer.attention.module, layer.attention.head_size
        if size > MAX_HEAD_SIZE:
            return f"its head size is above {MAX_HEAD_SIZE}"
        if not hasattr(attention, "config"):  # Its code is all in its `forward`, as MPNet's is.
            continue
        config = attention.config
        if attention.is_causal or vars(config).get("is_causal"):
            return f"layer {index}'s attention is causal"
        if not math.isclose(getattr(attention, "scaling", size**-0.5), size**-0.5):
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
