"""Real signals, sent to real jobs. Each job goes on with the run that the one before left."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from minbert_fast.errors import InputError
from tests.models import ROOT
from tests.training.jobs import assert_same_run, launch, launch_command

pytestmark = pytest.mark.slow


LONG = {"minbert.max_steps": 200, "minbert.checkpoint_every": 10, "minbert.lr": 1e-3}
PATIENCE = 300  # Seconds. It only keeps a fault from hanging the tests.


class Job:
    def __init__(self, run, command, cwd=ROOT):
        self.run, self._log = run, run.output.with_suffix(".log")
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            # A shell's background job ignores SIGINT, and would hand that down.
            options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
            self.top = psutil.Popen(command, cwd=cwd, **options)
        self.processes = [self.top]

    @property
    def said(self):
        return self._log.read_text()

    @property
    def step(self):
        names = (path.name for path in self.run.output.glob("checkpoints/step-*"))
        return max((int(name.removeprefix("step-")) for name in names), default=0)

    @property
    def ranks(self):
        return [each for each in self.processes if "--local_rank" in " ".join(each.cmdline())]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.said
            time.sleep(0.001)

    def wait_for_a_save(self):
        before = self.step
        self.wait_until(lambda: self.step > before or self.top.poll() is not None)
        assert self.top.poll() is None, self.said
        self.processes += self.top.children(recursive=True)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.top.pid, signal.SIGKILL)
        self.top.wait()

    def has_ended(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    return False
        return True


@contextmanager
def training(run, ranks):
    """A job that is past a save. After the block, all its processes must end by themselves."""
    command = launch_command(ranks, "train.py") if ranks > 1 else [sys.executable, "train.py"]
    job = Job(run, [*command, *run.flags, "--resume"])
    try:
        job.wait_for_a_save()
        yield job
        job.wait_until(job.has_ended)
    finally:
        job.kill()


def assert_saved_and_stopped(job):
    assert f"Stopped, and saved step {job.step}." in job.said
    assert not (job.run.output / "metrics.json").exists()


def test_one_process_is_killed_during_a_save_and_then_interrupted(run):
    run = run.but(LONG)
    with training(run, 1) as job:
        job.wait_until((run.output / "checkpoints/partial/weights.safetensors").exists)
        job.top.kill()
    with training(run, 1) as job:
        job.top.suspend()
        with pytest.raises(InputError, match="another run is writing"):
            run.prepare(resume=True)
        job.top.send_signal(signal.SIGINT)
        job.top.resume()
    assert_saved_and_stopped(job)
    assert job.top.returncode == 130 and "Traceback" not in job.said
    finish = [sys.executable, "train.py", *run.flags, "--resume"]
    for command in (finish, [*finish, f"--output={run.output}-unbroken"]):
        subprocess.run(command, cwd=ROOT, check=True)
    assert_same_run(run, run.but({}, f"{run.output.name}-unbroken"))


def test_two_ranks_outlive_every_kind_of_stop(run):
    run, unbroken = run.but(LONG), run.but(LONG, "unbroken")
    for stop in (
        lambda job: job.top.terminate(),
        lambda job: job.ranks[1].terminate(),
        lambda job: os.killpg(job.top.pid, signal.SIGINT),  # As Ctrl-C does.
    ):
        with training(run, 2) as job:
            stop(job)
        assert_saved_and_stopped(job)
    with training(run, 2) as job:
        job.ranks[1].kill()
    assert job.top.returncode
    saved = job.step
    for each in (run, unbroken):
        done = launch(2, "train.py", *each.flags, "--resume")
        assert done.returncode == 0, done.stderr
    assert run.metrics["train"]["resumed_from"] == saved
    assert_same_run(run, unbroken)
