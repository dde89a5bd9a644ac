import json
import shutil

import pytest
import torch

from minbert_fast.errors import InputError
from minbert_fast.training.corpus import SAMPLE
from tests.training.jobs import launch

SAVING = {
    "minbert.max_steps": 15,
    "minbert.checkpoint_every": 4,
    "minbert.keep_checkpoints": 9,
    "minbert.eval_every": 5,
    "minbert.lr": 1e-3,
}


def stopped_after(step, finished):
    """What is left of a run that was killed while it wrote its next checkpoint."""
    run, name = finished.but({}, f"stopped-{step}"), f"checkpoints/step-{step}"
    shutil.copytree(finished.output / name, run.output / name)
    (run.output / "checkpoints/partial").mkdir()
    (run.output / "checkpoints/partial/state.json").write_text("{")
    return run


def assert_same_run(resumed, unbroken, step):
    for key in ("task", "tokens", "lr", "loss"):
        assert resumed.logged(key) == unbroken.logged(key)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.metrics["dev"] == unbroken.metrics["dev"]
    assert (resumed.metrics["train"]["resumed_from"], resumed.metrics["train"]["steps"]) == (
        step,
        15,
    )


def test_a_new_process_goes_on_exactly_on_two_ranks(run):
    unbroken = run.but(SAVING)
    assert (done := launch(2, "train.py", *unbroken.flags)).returncode == 0, done.stderr
    resumed = stopped_after(8, unbroken)
    assert (done := launch(2, "train.py", *resumed.flags, "--resume")).returncode == 0, done.stderr
    assert_same_run(resumed, unbroken, 8)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("bf16", [False, True])
def test_every_zero_stage_and_precision(run, stage, bf16):
    unbroken = run.but(SAVING | {"zero_optimization.stage": stage, "bf16.enabled": bf16}).train()
    assert_same_run(stopped_after(8, unbroken).train(resume=True), unbroken, 8)


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_within_between_and_after_stages(run, zero_stage):
    stages = [{"objective": "mlm", "epochs": 0.5}, {"tasks": ["quora"]}, {"trainable": ["heads.*"]}]
    settings = {"minbert.stages": stages, "minbert.checkpoint_every": 1}
    settings |= {"minbert.keep_checkpoints": 15, "zero_optimization.stage": zero_stage}
    unbroken = run.but(SAVING | settings).train()
    first, second, last = json.loads((unbroken.output / "history.json").read_text())["stage_ends"]
    for step in (first, second, second + 1, last):
        assert_same_run(stopped_after(step, unbroken).train(resume=True), unbroken, step)


def test_old_checkpoints_are_pruned(run):
    run = run.but({"minbert.checkpoint_every": 1}).train()
    assert {path.name for path in (run.output / "checkpoints").iterdir()} == {"step-5", "step-6"}


def test_refuses_other_settings_or_data_but_not_moved_data(run, tmp_path):
    run, data = run.but(SAVING, "run").train(), shutil.copytree(SAMPLE, tmp_path / "data")
    with pytest.raises(InputError, match=r"minbert\.lr was 0\.001, and is now 0\.5"):
        run.but({"minbert.lr": 0.5}, "run").prepare(resume=True)
    moved = run.but({"minbert.data": str(data)}, "run")
    assert moved.prepare(resume=True).resumed.step == 15
    with (data / "sts-train.csv").open("a") as file:
        file.write("One more.\tAnd another.\t1\n")
    with pytest.raises(InputError, match="the training data of sts"):
        moved.prepare(resume=True)


def test_a_damaged_checkpoint_is_named(run):
    run = stopped_after(8, run.but(SAVING).train())
    for path in run.output.glob("checkpoints/step-8/deepspeed/*"):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="step-8 does not load"):
        run.train(resume=True)


def test_a_run_is_never_overwritten_unasked(run):
    with pytest.raises(InputError, match="is not empty; add --resume"):
        run.train().prepare()
