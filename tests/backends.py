"""The back ends that a shared test runs on, and how it forces one."""

from dataclasses import dataclass

import pytest
import torch

from minbert_fast.ops import backend, native

ISAS = ("avx512", "avx2", "portable")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Target:
    backend: str
    dtype: torch.dtype
    device: str = "cpu"
    isa: str = ""

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def force(self, monkeypatch):
        if self.isa and self.isa not in native.runnable_isas():
            pytest.skip(f"this processor has no {self.isa}")
        if self.interpreted and not backend.triton_is_interpreted():
            pytest.skip("Triton's interpreter is off, as there is a GPU")
        monkeypatch.setenv("MINBERT_BACKEND", self.backend)
        monkeypatch.setenv("MINBERT_CPU_ISA", self.isa)
        return self

    def param(self):
        place = self.isa or ("interpreted" if self.interpreted else self.device)
        name = f"{self.backend}-{place}-{str(self.dtype).removeprefix('torch.')}"
        if self.interpreted:
            return pytest.param(self, id=name, marks=pytest.mark.slow)
        return pytest.param(self, id=name, marks=pytest.mark.gpu if self.device == "cuda" else ())

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)


TARGETS = [
    *(Target("reference", dtype) for dtype in (FP32, BF16)),
    *(Target("cpu", dtype, isa=isa) for isa in ISAS for dtype in (FP32, BF16)),
    *(Target("triton", dtype) for dtype in (FP32, FP16)),
    *(Target("triton", dtype, "cuda") for dtype in (FP32, BF16, FP16)),
]
