"""Recognises the code around an encoder that is known to ignore its padded positions."""

from collections.abc import Iterator
from typing import Any

from torch import nn

_CONTAINERS = ("ModuleList", "ModuleDict", "DataParallel", "DistributedDataParallel")
_PIPELINES = ("TextClassification", "TokenClassification", "FillMask", "ZeroShotClassification")
_SENTENCE_MODELS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
# sentence-transformers' steps that apply the mask, or that treat each token or text by itself.
_MASKING_STEPS = (
    *("Transformer", "MLMTransformer", "WeightedLayerPooling", "Pooling", "SpladePooling"),
    *("Dense", "Dropout", "LayerNorm", "Normalize", "SparseAutoEncoder", "SparseStaticEmbedding"),
    *("StaticEmbedding", "Router"),
)


def only_hands_on(wrapper: Any) -> bool:
    """Whether it gives what its modules return to the caller, or to code that masks it."""
    return (
        _is_one_of(wrapper, "torch", (*_CONTAINERS, "OptimizedModule"))
        or _is_one_of(wrapper, "transformers", tuple(f"{name}Pipeline" for name in _PIPELINES))
        or type(wrapper).__module__.startswith(("peft.peft_model", "peft.tuners."))
    )


def masking_steps(module: Any) -> list[nn.Module]:
    """A model of sentence-transformers and its steps, if all of them ignore padding."""
    if not _is_one_of(module, "sentence_transformers", _SENTENCE_MODELS):
        return []
    steps = list(_steps(module))
    are_known = all(
        _is_a_group(step) or _is_one_of(step, "sentence_transformers", _MASKING_STEPS)
        for step in steps
    )
    return [module, *steps] if are_known else []


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    for step in module.children():
        yield step
        if _is_a_group(step) or type(step).__name__ == "Router":
            yield from _steps(step)


def _is_a_group(module: nn.Module) -> bool:
    return type(module) in (nn.Sequential, nn.ModuleDict)


def _is_one_of(thing: Any, package: str, names: tuple[str, ...]) -> bool:
    return type(thing).__module__.startswith(f"{package}.") and type(thing).__name__ in names
