"""`make gpu-check`'s order, its time limit, and how a second call goes on."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

from tests.models import ROOT

SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py"))
Part, run = SCRIPT["Part"], SCRIPT["run"]


def part(name, program="pass", needs=""):
    return Part(name, [sys.executable, "-c", f"print('{name} ran'); {program}"], needs)


def outcomes(folder):
    return [each["outcome"] for each in json.loads((folder / "progress.json").read_text()).values()]


def ran(folder):
    lines = (folder / "log.txt").read_text().splitlines()
    return [line.removesuffix(" ran") for line in lines if line.endswith(" ran")]


def test_the_order_is_by_value(tmp_path):
    commands = [" ".join(map(str, each.command)) for each in SCRIPT["parts"](tmp_path)]
    wanted = (
        "bench kernels",
        "bench steps",
        "plain engine",
        "attention",
        "passes replayed",
        "-m gpu",
    )
    firsts = [next(i for i, command in enumerate(commands) if x in command) for x in wanted]
    assert firsts[0] == 0 and firsts == sorted(set(firsts))


def test_a_failure_is_reported_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    parts = [part("a", "import os; os.abort()"), part("b", needs="no-such-program"), part("c")]
    run(parts, tmp_path / "check", 60)
    expected = ["FAILED with status -6", "skipped: it needs no-such-program", "passed"]
    assert outcomes(tmp_path / "check") == outcomes(tmp_path / "out" / "gpu-check") == expected


@pytest.mark.slow
def test_a_second_call_goes_on_and_a_part_that_hangs_blocks_none(tmp_path):
    parts = [part("a"), part("b", "exit(1)"), part("c", "import time; time.sleep(99)"), part("d")]
    run(parts, tmp_path, 3)
    assert outcomes(tmp_path) == ["passed", "FAILED with status 1", "out of time", "not run"]
    parts[1] = part("b")
    for _ in range(2):
        run(parts, tmp_path, 3)
    assert ran(tmp_path) == [*"abc", *"c", *"dbc"]
    assert outcomes(tmp_path) == ["passed", "passed", "out of time", "passed"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine with no GPU")
def test_it_refuses_to_pass_without_a_gpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", tmp_path]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 1 and b"sees no GPU" in done.stderr


@pytest.mark.slow
def test_its_parts_need_only_torch_triton_and_transformers(tmp_path):
    absent = "deepspeed duckdb hjson matplotlib openpyxl pandas psutil pydantic tensorboard"
    hide = f"import sys; sys.modules.update(dict.fromkeys('{absent}'.split()))"
    (tmp_path / "sitecustomize.py").write_text(hide)

    def printed(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "CI": ""}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=ROOT, env=environment, text=True
        )

    collected = printed("-m", "pytest", "-q", "-m", "gpu", "--collect-only")
    assert "test_the_check_of_steps_passes" in collected and ": needs " in collected
    steps = "from minbert_fast.bench.check import *; exit(report(check_steps('tiny')))"
    assert printed("-c", steps).startswith("ok")
    table = printed("-m", "minbert_fast.bench", "tiny", "AdamW", tmp_path)
    assert "the training command: not installed: hjson, pydantic" in table
    assert "bench.png: not installed: matplotlib" in table
