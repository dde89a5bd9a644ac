"""Training in int8, and how "auto" comes to take it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from minbert_fast import InputError, Predictor
from minbert_fast.ops.products import own_unit
from minbert_fast.settings.loading import load_config
from minbert_fast.training import int8_trial
from minbert_fast.training.engines.choosing import configure
from minbert_fast.training.ranks import Ranks
from tests.models import sample_rows
from tests.training.jobs import EXACT, assert_same_run, launch
from tests.training.plain import train_plainly
from tests.training.scenarios import MLM, RESUMED, with_nan_in_the_last_group
from tests.updates import assert_same_updates

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or own_unit(torch.int8) is None, reason="needs an int8 kernel"
)

INT8 = {"minbert.precision": "int8"}
ENGINES = [{}, *({"zero_optimization.stage": stage} for stage in (1, 3))]


@pytest.fixture
def run(run):
    return replace(run, config=None, is_fixed=True)


@pytest.fixture
def wide(run, tmp_path):
    """A run of a model that is just wide enough for "auto" to try int8."""
    folder = shutil.copytree(run.model, tmp_path / "wide")
    config = transformers.AutoConfig.from_pretrained(folder, hidden_size=int8_trial.MIN_WIDTH)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return replace(run, model=folder, settings={"train_batch_size": 16})


@pytest.mark.parametrize("engine", ENGINES, ids=str)
def test_it_follows_fp32(run, engine):
    ours, exact = run.but(EXACT | INT8 | engine, "int8").train(), train_plainly(run.but(EXACT))
    assert ours.metrics["train"]["precision"] == "int8"
    assert_same_updates(ours.weights, exact.weights, exact.start, tolerance=0.1)  # As for bf16.
    with pytest.raises(AssertionError):
        assert_same_updates(ours.weights, exact.weights, exact.start)


@pytest.mark.parametrize("settings", [*ENGINES[:2], MLM], ids=["plain", "ZeRO", "masked words"])
def test_it_resumes_exactly_and_in_int8(run, settings):
    unbroken = run.but(RESUMED | settings | INT8).train()
    resumed = replace(unbroken.stopped_after(2), settings=RESUMED | settings).train(resume=True)
    assert resumed.metrics["train"]["precision"] == "int8"
    assert_same_run(resumed, unbroken)


def test_a_nan_moves_no_weight(run):
    start = run.but({}, "start").prepare().model.state_dict()
    run = with_nan_in_the_last_group(run.but(EXACT | INT8))
    assert run.metrics["train"]["skipped_steps"] == 1
    torch.testing.assert_close(run.weights, dict(start), rtol=0, atol=0)


def test_its_model_is_an_ordinary_one_that_may_predict_in_int8_too(run):
    folder = run.but(INT8).train().output / "model"
    assert "int8" not in "".join(path.read_text() for path in folder.glob("*.json"))
    texts = [text for text, _ in sample_rows("ids-sst-dev.csv")]
    exact, fast = (
        Predictor(folder, precision=x).probabilities(texts, "sst") for x in ("fp32", "int8")
    )
    assert 0 < abs(fast - exact).max() < 0.02


def test_a_gpu_is_refused(tmp_path):
    config, ranks = (
        load_config(None, [], {"precision": "int8"}, 1),
        Ranks(0, 1, torch.device("cuda")),
    )
    with pytest.raises(InputError, match="int8 runs only on a CPU, and this model is on cuda"):
        configure(config, ranks, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [*ENGINES[:2], MLM, {"minbert.activation_checkpointing": True}],
    ids=["plain", "ZeRO", "masked words", "checkpointing"],
)
def test_auto_takes_it_says_why_and_leaves_no_trace_of_its_trial(wide, settings, capsys):
    chosen = wide.but(settings, "auto").train()
    assert "Training in int8, which is faster here: the gradient is" in capsys.readouterr().err
    assert chosen.metrics["train"]["precision"] == "int8"
    assert_same_run(chosen, wide.but(settings | INT8).train())


def test_auto_declines_a_gradient_that_is_too_far_off(wide, monkeypatch):
    monkeypatch.setattr(int8_trial, "MAX_ERROR", 1e-4)
    job = wide.prepare()
    assert job.setup.precision in ("fp32", "bf16") and "and the limit is" in job.precision_reason
    assert not any(layer.is_int8 for layer in job.model.encoder.layers)


@pytest.mark.parametrize(
    ("errors", "takes_int8", "said"),
    [
        ([0.05], True, "5.0% from"),
        ([0.2, 0.03, 0.04], True, "20.0%, 3.0%, 4.0% from"),
        ([0.2, 0.03, 0.09], False, "on 3 batches"),
        ([torch.nan] * 3, False, "nan%"),
    ],
)
def test_after_one_bad_batch_two_more_decide(wide, monkeypatch, errors, takes_int8, said):
    remaining = iter(errors)
    monkeypatch.setattr(int8_trial, "_gradient_error", lambda *_: next(remaining))
    job = wide.prepare()
    assert (job.setup.precision == "int8") == takes_int8 and said in job.precision_reason


def test_auto_declines_where_int8_gains_little(run, wide, monkeypatch):
    assert "gains little for a model narrower than 256" in run.prepare().precision_reason
    assert (
        "gains little below 64 tokens"
        in wide.but({"train_batch_size": 2}).prepare().precision_reason
    )
    monkeypatch.setenv("MINBERT_BACKEND", "reference")
    job = wide.but({}, "reference").prepare()
    assert job.setup.precision != "int8" and "no int8 kernel" in job.precision_reason


@pytest.mark.parametrize(
    "settings",
    [
        {"bf16.enabled": True},
        {"bf16.enabled": False},
        {"fp16.enabled": False},
        {"minbert.precision": "fp32"},
    ],
    ids=str,
)
def test_a_config_that_names_floating_point_keeps_it(wide, settings):
    job = wide.but(settings).prepare()
    assert job.setup.precision in ("fp32", "bf16") and not job.precision_reason


def test_a_run_that_began_in_floating_point_resumes_in_it(wide):
    unbroken = wide.but(RESUMED | {"minbert.precision": "fp32"}).train()
    resumed = replace(unbroken.stopped_after(2), settings=wide.settings | RESUMED).train(
        resume=True
    )
    assert_same_run(resumed, unbroken)


@pytest.mark.slow
def test_two_ranks_choose_together(wide):
    """The ranking loss makes them wait for each other within the trial."""
    run = wide.but({"minbert.tasks": {"sst": None, "sts": None, "quora": {"ranking_weight": 1}}})
    done = launch(2, "train.py", *run.flags)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Training in int8") == 1
    assert json.loads((run.output / "metrics.json").read_text())["train"]["precision"] == "int8"
