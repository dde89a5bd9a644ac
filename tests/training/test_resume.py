import json
import math
import resource
import shutil

import pytest

from minbert_fast.course.tasks import SAMPLE
from minbert_fast.errors import InputError
from minbert_fast.training.loop import Trainer
from tests.training.jobs import assert_same_run

pytestmark = pytest.mark.slow


SAVING = {
    "minbert.max_steps": 15,
    "minbert.checkpoint_every": 4,
    "minbert.keep_checkpoints": 9,
    "minbert.eval_every": 5,
    "minbert.lr": 1e-3,
}
CPU = {"device": "cpu"}


def assert_resumes(run, unbroken, step):
    assert run.train(resume=True).metrics["train"]["resumed_from"] == step
    assert_same_run(run, unbroken)


def saved(run):
    return {path.name for path in (run.output / "checkpoints").iterdir()}


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("bf16", [False, True])
def test_every_zero_stage_and_precision(run, stage, bf16):
    unbroken = run.but(SAVING | {"zero_optimization.stage": stage, "bf16.enabled": bf16}).train()
    assert_resumes(unbroken.stopped_after(8), unbroken, 8)


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_optimization": {"stage": 2, "offload_optimizer": CPU}},
        {"zero_optimization": {"stage": 3, "offload_optimizer": CPU, "sub_group_size": 1000}},
        {
            "scheduler": {
                "type": "WarmupDecayLR",
                "params": {"total_num_steps": "auto", "warmup_num_steps": 5},
            }
        },
        {"minbert.optimizer": "torch", "gradient_accumulation_steps": 2},
        pytest.param({"bf16.enabled": False, "fp16.enabled": True}, marks=pytest.mark.gpu),
    ],
    ids=["offload", "subgroups", "scheduler", "torch", "fp16"],
)
def test_other_engines(run, settings):
    unbroken = run.but(SAVING | settings).train()
    assert_resumes(unbroken.stopped_after(8), unbroken, 8)


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_within_between_and_after_stages(run, zero_stage):
    stages = [{"objective": "mlm", "epochs": 0.5}, {"tasks": ["quora"]}, {"trainable": ["heads.*"]}]
    settings = {"minbert.stages": stages, "minbert.checkpoint_every": 1}
    settings |= {"minbert.keep_checkpoints": 15, "zero_optimization.stage": zero_stage}
    unbroken = run.but(SAVING | settings).train()
    first, second, last = json.loads((unbroken.output / "history.json").read_text())["stage_ends"]
    for step in (first, second, second + 1, last):
        assert_resumes(unbroken.stopped_after(step), unbroken, step)


def test_old_checkpoints_are_pruned(run):
    assert saved(run.but({"minbert.checkpoint_every": 1}).train()) == {"step-5", "step-6"}


def test_refuses_other_settings_or_data_but_not_moved_data(run, tmp_path):
    run, data = run.but(SAVING, "run").train(), shutil.copytree(SAMPLE, tmp_path / "data")
    with pytest.raises(InputError, match=r"minbert\.lr was 0\.001, and is now 0\.5"):
        run.but({"minbert.lr": 0.5}, "run").prepare(resume=True)
    with pytest.raises(InputError, match="scheduler was null"):
        run.but({"scheduler.type": "WarmupLR"}, "run").prepare(resume=True)
    with pytest.raises(InputError, match="the number of stages was 1"):
        run.but({"minbert.stages": [{}, {}]}, "run").prepare(resume=True)
    moved = run.but({"minbert.data": str(data)}, "run")
    assert moved.prepare(resume=True).resumed.progress.step == 15
    with (data / "sts-train.csv").open("a") as file:
        file.write("One more.\tAnd another.\t1\n")
    with pytest.raises(InputError, match="the training data of sts"):
        moved.prepare(resume=True)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("exp_avg_sq.safetensors", lambda data: data[:1000]),
        ("state.json", lambda data: b""),
        ("checksums.json", lambda data: b"{}"),
    ],
)
def test_a_damaged_checkpoint_leaves_the_one_before(run, name, damage):
    unbroken = run.but(SAVING).train()
    run = unbroken.stopped_after(12)
    (path := run.output / "checkpoints/step-12" / name).write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"step-12 is damaged .* no checkpoint is whole"):
        run.prepare(resume=True)
    shutil.copytree(unbroken.output / "checkpoints/step-8", run.output / "checkpoints/step-8")
    assert_resumes(run, unbroken, 8)
    assert "step-12 is damaged" in (run.output / "history.json").read_text()


def test_a_save_that_finds_no_room_leaves_the_one_before(run):
    unbroken = run.but(SAVING | {"tensorboard.enabled": False}).train()
    run = unbroken.stopped_after(8).but({"minbert.keep_checkpoints": 1}, "stopped-8")
    room = (run.output / "checkpoints/step-8/weights.safetensors").stat().st_size // 2
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write .*; --resume goes on from step 8"):
            run.train(resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(run) == {"step-8"}
    assert_resumes(run, unbroken, 8)


@pytest.mark.parametrize("every", [0, 4])
def test_a_weight_that_is_not_finite_is_never_saved(run, every):
    job = (run := run.but({"minbert.checkpoint_every": every})).prepare()
    job.model.bert.pooler.dense.bias.data[0] = math.inf  # No step reads it, so none is skipped.
    with pytest.raises(InputError, match=r"pooler\.dense\.bias is no longer finite"):
        Trainer(job).run()
    assert not saved(run) and not (run.output / "model").exists()


def test_a_run_is_never_overwritten_unasked(run):
    with pytest.raises(InputError, match="is not empty; add --resume"):
        run.train().prepare()
    with pytest.raises(InputError, match="a finished run with no checkpoint"):
        run.prepare(resume=True)
