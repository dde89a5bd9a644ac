"""Fine-tune a stock BERT faster, with the same results.

The public surface is `BertModel`, `FusedAdamW` and the names in `minbert_fast.ops.__all__`.
Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minbert_fast import ops
    from minbert_fast.encoder.model import BertModel
    from minbert_fast.optim.adamw import FusedAdamW

__all__ = ["BertModel", "FusedAdamW", "ops"]

_MODULES = {"BertModel": "encoder.model", "FusedAdamW": "optim.adamw"}


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and neither the kernels nor `--help` need it.
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
