"""Two launchers as two nodes, each with a working folder that the other never reads."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from tests.models import ROOT, SAMPLE
from tests.training.jobs import assert_same_run, free_port, launch
from tests.training.test_signals import Job

pytestmark = pytest.mark.slow

SETTINGS = {
    "minbert.max_steps": 60,
    "minbert.checkpoint_every": 10,
    "minbert.eval_every": 5,
    "minbert.curve_examples": 4,
    "minbert.lr": 1e-3,
}


@pytest.fixture
def homes(tmp_path):
    for node in ("first", "second"):
        shutil.copytree(SAMPLE, tmp_path / node / "data")
        (tmp_path / node / "hosts").write_text("first slots=1\nsecond slots=1\n")
    return tmp_path / "first", tmp_path / "second"


@contextmanager
def nodes(run, homes):
    launcher = ["env", "DS_ACCELERATOR=cpu", Path(sys.executable).with_name("deepspeed")]
    launcher += ["--hostfile=hosts", "--no_ssh", "--master_addr=127.0.0.1"]
    launcher += [f"--master_port={free_port()}"]
    flags = [*replace(run, output=Path("run")).flags, "--data=data", "--resume"]
    jobs = [
        Job(
            replace(run, output=home / "run"),
            [*launcher, f"--node_rank={rank}", ROOT / "train.py", *flags],
            home,
        )
        for rank, home in enumerate(homes)
    ]
    try:
        yield jobs
        for job in jobs:
            job.wait_until(job.has_ended)
    finally:
        for job in jobs:
            job.kill()


@pytest.mark.parametrize("stage", [1, 3])
def test_they_resume_exactly_after_one_is_killed(run, homes, stage, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run = run.but(SETTINGS | {"zero_optimization.stage": stage})
    with nodes(run, homes) as (first, second):
        first.wait_for_a_save()
        second.kill()
    saved = first.step
    assert first.top.returncode and "Traceback" not in first.said, first.said
    assert "error: lost contact with another rank" in first.said
    assert f"--resume goes on from step {saved}" in first.said

    with nodes(run, homes) as jobs:
        pass
    assert [job.top.returncode for job in jobs] == [0, 0], first.said
    assert not (homes[1] / "run").exists()
    resumed, done = jobs[0].run, launch(2, "train.py", *run.flags)
    assert done.returncode == 0, done.stderr
    assert (resumed.metrics["train"]["resumed_from"], resumed.metrics["train"]["ranks"]) == (
        saved,
        2,
    )
    assert_same_run(resumed, run)


def test_nodes_with_different_files_are_refused(run, homes):
    path = homes[1] / "data" / "sts-train.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with nodes(run, homes) as (first, _):
        pass
    assert "error: the training data of sts differs between rank 0 and rank 1" in first.said


def test_a_rank_on_a_gpu_and_one_on_a_cpu_are_refused():
    program = (
        "import sys, torch; from minbert_fast.training.ranks import Ranks; "
        "Ranks(int(sys.argv[1]), 2, torch.device(sys.argv[2]))._connect()"
    )
    place = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, *each], env=place, stderr=subprocess.PIPE)
        for each in (("0", "cpu"), ("1", "cuda"))
    ]
    first, _ = (rank.communicate(timeout=300)[1] for rank in ranks)
    assert b"rank 1 has a GPU, and rank 0 has none that it can use" in first
