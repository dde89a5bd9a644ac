"""What a benchmark is: one piece of work, our way of doing it, and its peers' ways."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from minbert_fast.bench.lengths import Workload
from minbert_fast.ops import backend
from minbert_fast.ops.cards import default_device
from minbert_fast.ops.cpu.units import Unit
from minbert_fast.ops.products import own_unit

Work = Callable[[], Any]
# Allocates what its work needs. A peer that cannot run here raises, with the reason.
Contender = Callable[[], Work]

_TINY_MODEL = {
    "vocab_size": 200,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 64,
}


@dataclass(frozen=True)
class Setup:
    size: str  # tiny, quick or full
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on_this_machine(cls, size: str) -> "Setup":
        device = default_device(0)
        return cls(
            size, device, torch.bfloat16 if backend.has_native_bf16(device) else torch.float32
        )

    def model_config(self, **changes: Any) -> Any:
        """transformers' defaults are bert-base's sizes."""
        return transformers.BertConfig(**(_TINY_MODEL if self.size == "tiny" else {}) | changes)

    def own_unit(self, is_int8: bool = False) -> Unit | None:
        """None where the products are not ours."""
        return (
            own_unit(torch.int8 if is_int8 else self.dtype) if self.device.type == "cpu" else None
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def require_gpu(self) -> None:
        if self.device.type != "cuda":
            raise RuntimeError("needs a GPU")

    def require_time_to_compile(self) -> None:
        if not (self.size == "full" or (self.size == "quick" and self.device.type == "cuda")):
            raise RuntimeError("takes long to compile, so it runs with --size full")


@dataclass(frozen=True)
class Case:
    subject: str
    workload: Workload | None
    ours: Contender
    peers: Mapping[str, Contender]
    # The least that one call must compute and move. They set its ceiling.
    flops: float = 0.0
    traffic: float = 0.0
    # Real tokens, where a call is whole steps. Each contender then gets a process of its own.
    tokens: int = 0
    is_int8: bool = False  # Then its ceiling is int8's, though its peers are in floating point.
    # Then each side is timed within a CUDA graph. A small kernel takes far less than its launch.
    is_replayed: bool = False

    def __str__(self) -> str:
        return f"{self.subject}: {self.workload}" if self.workload else self.subject
