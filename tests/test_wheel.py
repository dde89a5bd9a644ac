"""A wheel built as on a machine without nvcc, and run away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.models import ROOT

pytestmark = pytest.mark.slow


def test_a_wheel_without_cuda_trains_and_benchmarks(tiny_bert, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    # CMake takes this variable for the result of its search for nvcc.
    no_nvcc = "--config-settings=cmake.define.CMAKE_CUDA_COMPILER=NOTFOUND"
    subprocess.check_call([*pip, "wheel", "--no-deps", no_nvcc, "--wheel-dir", tmp_path, ROOT])
    subprocess.check_call([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")])
    assert not (site / "minbert_fast/lib/cuda.so").exists()

    # -S passes over the editable install's import hook, which would find the checkout.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", site / "bin/minbert-fast"]
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}

    def printed(*arguments):
        return subprocess.check_output([*command, *arguments], cwd=tmp_path, env=environment)

    assert json.loads(printed("train", "--model", tiny_bert))["train"]["backend"] == "cpu"
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
    assert b"kernels: cpu" in printed("bench", "--size=tiny", "--only=GELU")
    assert len(list(tmp_path.glob("runs/*/bench.png"))) == 1
