"""No nvcc can break the install. Each stand-in is the real one, with a limit of an older one."""

import shutil
import subprocess

import pytest

from tests.models import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc"),
]


def configured(folder, refused, *settings):
    nvcc = folder / "nvcc"
    nvcc.write_text(
        f'#!/bin/sh\ncase "$*" in *{refused}*) echo "nvcc fatal: {refused}" >&2; exit 1;; esac\n'
        f'exec {shutil.which("nvcc")} "$@"\n'
    )
    nvcc.chmod(0o755)
    command = [
        "cmake",
        "-S",
        ROOT,
        "-B",
        folder / "build",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        *settings,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def targets(folder):
    command = ["cmake", "--build", folder / "build", "--target", "help"]
    return subprocess.check_output(command, text=True).split()


def test_an_nvcc_before_11_8_builds_without_sm_90(tmp_path):
    # CMake runs this file just after it has found the compiler's version.
    (older := tmp_path / "older.cmake").write_text("set(CMAKE_CUDA_COMPILER_VERSION 11.5)")
    configured(tmp_path, "compute_90", f"-DCMAKE_USER_MAKE_RULES_OVERRIDE_CUDA={older}")
    subprocess.run(["cmake", "--build", tmp_path / "build", "--target", "cuda"], check=True)
    assert (tmp_path / "build" / "cuda.so").exists()


def test_an_nvcc_that_cannot_compile_the_source_costs_only_that_library(tmp_path):
    assert "does not compile adamw.cu" in " ".join(configured(tmp_path, "adamw.cu").stderr.split())
    assert "cpu_portable" in targets(tmp_path) and "cuda" not in targets(tmp_path)
