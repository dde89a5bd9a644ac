"""Fine-tune a stock BERT faster, with the same results.

The public surface is the names in `__all__`, here and in `minbert_fast.ops` and
`minbert_fast.extend`. Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minbert_fast import ops
    from minbert_fast.api import Run, train
    from minbert_fast.encoder.model import BertModel
    from minbert_fast.encoder.switch import accelerate, restore
    from minbert_fast.errors import FallbackWarning, InputError, TruncationWarning
    from minbert_fast.inference.predictor import Predictor
    from minbert_fast.ops.norm_module import FusedLayerNorm
    from minbert_fast.optim.adamw import FusedAdamW
    from minbert_fast.optim.apex_adam import FusedAdam

__all__ = [
    "BertModel",
    "FallbackWarning",
    "FusedAdam",
    "FusedAdamW",
    "FusedLayerNorm",
    "InputError",
    "Predictor",
    "Run",
    "TruncationWarning",
    "accelerate",
    "ops",
    "restore",
    "train",
]

_MODULES = {
    "BertModel": "encoder.model",
    "FallbackWarning": "errors",
    "FusedAdam": "optim.apex_adam",
    "FusedAdamW": "optim.adamw",
    "FusedLayerNorm": "ops.norm_module",
    "InputError": "errors",
    "Predictor": "inference.predictor",
    "Run": "api",
    "TruncationWarning": "errors",
    "accelerate": "encoder.switch",
    "restore": "encoder.switch",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and neither the kernels nor `--help` need it.
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
