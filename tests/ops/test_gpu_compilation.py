"""Compiled for a GPU, not run on one."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# Bytes of shared memory for one block. sm_86 and sm_89 cards run sm_80's code with 99 KiB.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
KERNELS = {
    f"{op}.{direction}"
    for op in ("attention", "embedding", "activation", "layer_norm")
    for direction in ("_forward", "_backward")
} | {"adamw._step", "rotary._turn", "attention._bias_backward"}
KERNELS |= {"activation._gate_forward", "activation._gate_backward"}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("architecture", SHARED_MEMORY)]


@pytest.fixture(scope="module")
def compiled(request):
    def compile_all(architecture):
        output = subprocess.check_output(
            [
                sys.executable,
                "-Werror::UserWarning",
                "-m",
                "tests.ops.compile_for_gpu",
                str(architecture),
            ],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            cwd=request.config.rootpath,
        )
        return [json.loads(line) for line in output.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_all, SHARED_MEMORY), strict=True))


def test_every_kernel_compiles_within_shared_memory(compiled, architecture):
    kernels = compiled[architecture]
    expected = {name for name in KERNELS if architecture >= 80 or "attention" not in name}
    assert {each["kernel"] for each in kernels} == expected
    assert not [each for each in kernels if each["shared"] > SHARED_MEMORY[architecture]]


def test_nothing_spills_at_bert_bases_sizes(compiled, architecture):
    kernels = [each for each in compiled[architecture] if each["size"] in (64, 768)]
    assert sum(each["size"] == 64 for each in kernels) == {75: 0, 80: 42, 90: 50}[architecture]
    assert not [each for each in kernels if each["spilled"]]


def test_grids_use_only_the_axis_that_may_pass_65535(compiled, architecture):
    assert {len(each["grid"]) for each in compiled[architecture]} == {1}
