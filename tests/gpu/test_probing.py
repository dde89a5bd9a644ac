"""A card that cannot be used, or not fully, gets one line that says how to mend it."""

import subprocess
import sys
import sysconfig

import pytest
import torch

from minbert_fast.errors import FallbackWarning, InputError
from minbert_fast.ops import backend, cards
from minbert_fast.ops.triton import activation, self_check
from tests import needs
from tests.models import ROOT, SAMPLE

HOST = torch.device("cpu")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040).\nPlease update"
V100 = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors"


@pytest.fixture
def failing_card(monkeypatch):
    def install(message):
        def ones(*_, **__):
            probes.append(message)
            raise RuntimeError(message)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch, "ones", ones)
        return probes

    probes = []
    cards._problem.cache_clear()
    yield install
    cards._problem.cache_clear()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OLD_DRIVER, "update the driver"),
        (V100, "has no code for this GPU; install a build"),
        ("CUDA error: out of memory", r"fails \(CUDA error: out of memory\); nvidia-smi"),
    ],
)
def test_a_card_that_fails_is_probed_once_and_the_cpu_runs(failing_card, error, advice):
    probes = failing_card(error)
    with pytest.warns(FallbackWarning, match=f"running on the CPU, because .*{advice}") as caught:
        assert cards.default_device(0) == cards.default_device(0) == HOST
    assert len(probes) == len(caught) == 1 and "\n" not in str(caught[0].message)


def test_a_rank_with_no_card_of_its_own_is_refused(failing_card):
    failing_card("")
    with pytest.raises(InputError, match="needs GPU 1, and torch sees 1"):
        cards.default_device(1)


def test_a_torch_without_cuda_beside_a_driver_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    with pytest.warns(FallbackWarning, match="built without CUDA"):
        assert cards.default_device() == HOST


@pytest.mark.slow
@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(),
    reason="needs a torch for CUDA, and no driver that it can use",
)
@pytest.mark.parametrize("way", ["command", "python"])
def test_zero_trains_on_the_cpu_beside_a_card_that_only_nvml_sees(tiny_bert, tmp_path, way):
    needs.package("deepspeed")
    flags = ["--config=configs/ds.json", f"--model={tiny_bert}", f"--output={tmp_path}/run"]
    options = f"'{SAMPLE}', config='configs/ds.json', model='{tiny_bert}', output='{tmp_path}/run'"
    program = (
        "import torch; torch.cuda.device_count = lambda: 1; "
        + {
            "command": "from minbert_fast.cli import launched; launched()",
            "python": f"import minbert_fast; minbert_fast.train({options})",
        }[way]
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    (line,) = [line for line in done.stderr.splitlines() if "update the driver" in line]
    assert way == "python" or line.startswith("minbert_fast: running on the CPU, because")
    assert "on 1 cpu rank(s), ZeRO stage 1" in done.stderr


def test_the_self_check_passes(on_gpu):
    with on_gpu():
        assert self_check.kernel_problem(torch.device("cuda", 0)) == ""


@pytest.mark.slow
def test_the_self_check_is_blind_to_its_callers_modes_and_draws_nothing(pretend):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert self_check.problem(HOST) == ""
    assert torch.equal(state, torch.get_rng_state())


def no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)


def no_headers(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: "/nowhere")


def wrong_kernel(monkeypatch):
    real = activation.backward
    monkeypatch.setattr(activation, "backward", lambda grad, *rest: real(grad * 1.001, *rest))


def failing_assembler(monkeypatch):
    def forward(*_):
        raise subprocess.CalledProcessError(255, "ptxas")

    monkeypatch.setattr(activation, "forward", forward)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (no_compiler, "no C compiler; install gcc"),
        (no_headers, "no Python.h; install Python's headers"),
        (wrong_kernel, "GELU kernel gives wrong results"),
        (failing_assembler, "does not run here .*ptxas"),
    ],
)
def test_a_triton_that_fails_leaves_torchs_kernels(pretend, monkeypatch, damage, advice):
    damage(monkeypatch)
    problem, card = self_check.problem(HOST), torch.device("cuda", 0)
    with pretend().installed(), monkeypatch.context() as patch:
        patch.setattr(backend, "_triton_problem", lambda device: problem)
        with pytest.warns(FallbackWarning, match=f"using torch's own kernels, because .*{advice}"):
            assert backend.choose(card, torch.float32).name == "torch"
        with pytest.warns(FallbackWarning, match=f"torch's AdamW kernel, because .*{advice}"):
            assert not backend.choose_optimizer(card, torch.float32).has_kernels
