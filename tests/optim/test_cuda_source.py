"""The CUDA optimizer without a GPU: compiled for one, and its indexing run on the host."""

import ctypes
import re
import shutil
import subprocess

import pytest
import torch

from minbert_fast.ops import backend
from minbert_fast.optim import kernels
from tests.models import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed"),
]
GROUP = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 0.5, "weight_decay": 0.2, "maximize": False}


def nvcc(*arguments):
    command = ["nvcc", "-std=c++17", "-O2", f"-I{ROOT / 'csrc'}", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda") / "on_host.so"
    nvcc("-shared", "-Xcompiler=-fPIC", ROOT / "tests/optim/cuda_on_host.cu", "-o", library)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_compiles_without_spills(architecture, tmp_path):
    source, cubin = ROOT / "csrc/cuda/adamw.cu", tmp_path / "adamw.cubin"
    log = nvcc("-cubin", f"-arch={architecture}", "-Xptxas=-v", source, "-o", cubin)
    assert "adamw_kernel" in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_element_is_updated_once_and_no_other(on_host, dtype):
    # Three launches' worth, the second all empty; a guard element lies after each tensor.
    sizes = [0, 1, 255, 256, 257, 0, 0, 8191, 8192, 8193, 30_000, *[7] * 24, *[0] * 35, 9000, 0]
    pieces = [part for size in sizes for part in (size, 1)]
    is_guard = torch.arange(len(pieces)).repeat_interleave(torch.tensor(pieces)) % 2 == 1
    weights, grads = (torch.randn(sum(pieces)).to(dtype) for _ in range(2))
    state = {name: torch.zeros(len(weights)) for name in ("exp_avg", "exp_avg_sq")}
    if dtype != torch.float32:
        state["master"] = weights.float()
    before = weights.float().clone()
    stock = torch.nn.Parameter(before.clone())
    stock.grad = grads.float() * 0.25
    torch.optim.AdamW([stock], **GROUP).step()

    updates = [
        kernels.Update(
            param,
            grad,
            dict(zip(state, rest, strict=True), step=torch.tensor(1.0)),
            GROUP | {"amsgrad": False},
        )
        for param, grad, *rest in zip(
            *(flat.split(pieces)[::2] for flat in (weights, grads, *state.values())), strict=True
        )
    ]
    table = kernels._table(updates)
    scale = ctypes.byref(ctypes.c_float(0.25))
    assert on_host.run_launches(table, ctypes.c_int64(len(table)), scale) == 2

    master = state.get("master", weights)
    torch.testing.assert_close(master, torch.where(is_guard, before, stock.detach()))
    assert torch.equal(weights, master.to(dtype))


@pytest.mark.gpu
def test_a_gpu_gets_our_kernel():
    assert backend.choose_optimizer(torch.device("cuda", 0), torch.bfloat16).name == backend.CUDA
