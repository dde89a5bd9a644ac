"""The plain engine against plain PyTorch, and against DeepSpeed's."""

import json
import math
import sys
from dataclasses import replace

import pytest
import torch

from minbert_fast.errors import InputError
from minbert_fast.report.run_files import read_history
from minbert_fast.training.engines import plain
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.loop import Trainer
from tests.training.jobs import EXACT, assert_refused, assert_same_run
from tests.training.overfitting import assert_keeps_the_best, overfitting
from tests.training.plain import assert_trains_as_plain_pytorch, train_plainly
from tests.training.scenarios import AT_EVERY_STAGE, MLM, RESUMED, with_nan_in_the_last_group
from tests.updates import assert_same_updates

ZERO = {"zero_optimization.stage": 1}


@pytest.fixture
def run(run):
    return replace(run, config=None, is_fixed=True)


def engine_of(run):
    train = run.metrics["train"]
    return train["engine"], train["zero_stage"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("plain", 0)),
        ({"gradient_accumulation_steps": 2, "optimizer.type": "AdamW"}, ("plain", 0)),
        ({"zero_optimization.stage": 0}, ("deepspeed", 0)),
        ({"scheduler.type": "WarmupLR"}, ("deepspeed", 1)),
        ({"bf16.check_grad_overflow": True}, ("deepspeed", 1)),
    ],
)
def test_deepspeed_runs_only_where_a_setting_asks_for_it(run, settings, expected):
    setup = run.but(settings).prepare().setup
    assert (setup.name, setup.zero_stage) == expected


@pytest.mark.parametrize(
    "settings",
    [*AT_EVERY_STAGE.values(), {"minbert.optimizer": "torch"}],
    ids=[*AT_EVERY_STAGE, "torch"],
)
def test_it_gives_plain_pytorchs_result(run, settings):
    run = run.but(EXACT | settings).train()
    assert engine_of(run) == ("plain", 0)
    assert_trains_as_plain_pytorch(run)


@pytest.mark.parametrize("settings", [{}, MLM], ids=["tasks", "masked words"])
def test_both_engines_give_the_same_updates_with_dropout_on(run, settings):
    run = run.but(EXACT | settings | {"minbert.dropout": 0.1}, "plain").train()
    zero, start = run.but(ZERO, "zero").train(), run.but({}, "start").prepare().model.state_dict()
    assert (engine_of(run), engine_of(zero)) == (("plain", 0), ("deepspeed", 1))
    assert_same_updates(run.weights, zero.weights, start)


@pytest.mark.parametrize(
    ("first", "second"), [({}, ZERO), (ZERO, {})], ids=["to ZeRO", "from ZeRO"]
)
def test_each_resumes_the_others_checkpoint(run, first, second):
    started = run.but(EXACT | RESUMED | first).train()
    resumed = replace(started.stopped_after(2), settings=EXACT | RESUMED | second).train(
        resume=True
    )
    assert resumed.metrics["train"]["resumed_from"] == 2 and engine_of(resumed) != engine_of(
        started
    )
    assert_trains_as_plain_pytorch(resumed)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_resumes_exactly_and_in_the_precision_that_it_had(run, precision):
    unbroken = run.but(RESUMED | {"minbert.precision": precision}).train()
    resumed = replace(unbroken.stopped_after(2), settings=RESUMED).train(resume=True)
    assert resumed.metrics["train"]["precision"] == precision
    assert_same_run(resumed, unbroken)


def test_it_keeps_the_best_point(run, tmp_path):
    assert_keeps_the_best(run.but(EXACT | overfitting(tmp_path)).train())


def test_a_nan_moves_no_weight(run):
    start = run.but({}, "start").prepare().model.state_dict()
    run = with_nan_in_the_last_group(run.but(EXACT))
    assert run.metrics["train"]["skipped_steps"] == 1
    torch.testing.assert_close(run.weights, dict(start), rtol=0, atol=0)


def test_a_loss_scale_changes_no_update(run):
    """A CPU has no fp16 path, so the products stay in fp32 here."""
    with (run := run.but(EXACT | RESUMED)).prepared() as job:
        Trainer(replace(job, setup=replace(job.setup, precision="fp16"))).run()
    assert_trains_as_plain_pytorch(run)
    state = json.loads((run.output / "checkpoints/step-6/state.json").read_text())
    assert state["counters"]["loss_scale"] == {
        "cur_scale": 2**10,
        "cur_iter": 6,
        "last_overflow_iter": -1,
    }


def test_the_loss_scale_halves_on_an_overflow_and_doubles_after_a_thousand_steps():
    scale, powers = plain._LossScale(), []
    for step in range(1003):
        scale.update(overflowed=step == 1)
        powers.append(math.log2(scale.cur_scale))
    assert powers == [10] + [9] * 1000 + [10] * 2


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_16_bits_follow_fp32(run, precision):
    ours = run.but(EXACT | {"minbert.precision": precision}, precision).train()
    exact = train_plainly(run.but(EXACT))
    assert ours.metrics["train"]["precision"] == precision
    # As under ZeRO: bf16 rounds by up to 0.4%, and a few dozen roundings lie behind each gradient.
    assert_same_updates(ours.weights, exact.weights, exact.start, tolerance=0.1)


def test_tensorboard_gets_the_losses(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = run.but({"minbert.sampling": "round-robin"}).train()
    events = EventAccumulator(str(run.output / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("loss/sst")] == pytest.approx(run.logged("loss")[::3])


def test_a_run_that_diverges_stops(run):
    with pytest.raises(InputError, match="5 steps in a row"):
        run.but({"minbert.lr": 1e30, "minbert.max_steps": 20}).train()


def test_the_recipes_flags(run, command):
    flags = "--epochs=2", "--lr=0.003", "--batch-size=50", "--precision=bf16"
    assert command("--set=minbert.max_steps=null", *flags).exit_code == 0
    train = run.metrics["train"]
    assert (train["steps"], train["batch_size"], train["precision"]) == (12, 50, "bf16")
    assert max(run.logged("lr")) == pytest.approx(0.003)


def test_a_flag_that_a_setting_overrules_gets_a_note(run, command):
    assert command("--epochs=2", "--lr=0.003", '--set=minbert.stages=[{"lr": 0.1}]').exit_code == 0
    assert read_history(run.output)["notes"][-2:] == [
        "--lr has no effect on stage 1, which sets its own",
        "--epochs has no effect, as max_steps sets the run's length",
    ]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--epochs=0", "epochs is 0.0"),
        ("--lr=nan", "lr is NaN"),
        ("--batch-size=0", "batch_size is 0"),
        ("--precision=fp8", "should be 'auto', 'fp32', 'bf16', 'fp16' or 'int8'"),
        ("--kind=tags", '"tags" is not one of classes, ordered, score'),
    ],
)
def test_a_bad_value_gets_one_line(command, flag, cause):
    assert_refused(command(flag), cause)


def test_a_missing_deepspeed_gets_one_line(command, monkeypatch):
    internals.import_deepspeed.cache_clear()
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert_refused(command("--set=zero_optimization.stage=1"), "this run needs DeepSpeed")
