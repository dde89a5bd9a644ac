"""The best point of the dev curve, and early stopping."""

import signal
from unittest.mock import patch

import pytest
import torch

from minbert_fast.errors import InputError
from minbert_fast.report.run_files import read_history
from minbert_fast.training.stopping import Stopped, StopRequests
from tests.training.jobs import assert_same_run
from tests.training.overfitting import assert_keeps_the_best, overfitting

pytestmark = pytest.mark.slow


CPU = {"device": "cpu"}


@pytest.fixture
def run(run, tmp_path):
    return run.but(overfitting(tmp_path), "run")


def notes(run):
    return " ".join(read_history(run.output)["notes"])


@pytest.mark.parametrize(
    "zero",
    [*({"stage": stage} for stage in range(4)), {"stage": 3, "offload_optimizer": CPU}],
    ids=str,
)
@pytest.mark.parametrize("bf16", [False, True])
def test_the_model_and_its_scores_are_of_the_best_point(run, zero, bf16):
    assert_keeps_the_best(run.but({"zero_optimization": zero, "bf16.enabled": bf16}).train())


def test_the_last_step_can_be_the_best(run):
    task = run.settings["minbert.tasks.mood"]
    run = run.but({"minbert.tasks.mood": task | {"dev": task["train"]}}).train()
    assert run.metrics["train"]["model_step"] == 12 and "best on dev" not in notes(run)


def test_without_keep_best_the_last_weights_stay(run):
    run = run.but({"minbert.keep_best": False}).train()
    assert run.metrics["train"]["model_step"] == 12
    torch.testing.assert_close(run.weights, run.weights_after(12), rtol=0, atol=0)
    assert not list(run.output.glob("checkpoints/*/best.safetensors"))


def test_an_earlier_stage_neither_wins_nor_ends_the_run(run):
    run = run.but({"minbert.stages": [{"epochs": 3}, {"epochs": 1}], "minbert.patience": 1}).train()
    assert run.metrics["train"]["model_step"] >= 10


@pytest.mark.draws_page
def test_patience_ends_the_run_for_good(run):
    patient = {"minbert.patience": 2, "minbert.keep_best": False, "minbert.checkpoint_every": 100}
    run = run.but(patient | {"minbert.max_steps": 40}).train()
    train = run.metrics["train"]
    assert train["steps"] == len(run.logged("loss")) == train["model_step"] + 2 * 2 < 40
    assert (
        f"Stopped early at step {train['steps']} of 40" in (run.output / "report.html").read_text()
    )
    assert_same_run(run.stopped_after(train["steps"]).train(resume=True), run)


def test_patience_needs_a_curve(run):
    with pytest.raises(InputError, match="patience counts points of the dev curve"):
        run.but({"minbert.patience": 1, "minbert.eval_every": 0}).prepare()


def test_the_best_weights_outlive_their_own_checkpoint(run):
    run.train()
    for step in (10, 12):
        assert run.metrics["train"]["model_step"] < step
        assert_same_run(run.stopped_after(step).train(resume=True), run)


def test_a_stop_at_the_best_step_does_not_lose_its_point(run):
    best, stopped = run.train().metrics["train"]["model_step"], run.but({}, "stopped")

    def pending(self):
        saved = stopped.output / f"checkpoints/step-{best - 1}"
        return signal.SIGTERM if saved.exists() else 0

    with patch.object(StopRequests, "pending", pending), pytest.raises(Stopped):
        stopped.train()
    assert stopped.train(resume=True).metrics["train"]["resumed_from"] == best
    assert_same_run(stopped, run)
    assert read_history(stopped.output)["dev_curve"] == read_history(run.output)["dev_curve"]


def test_other_dev_examples_start_the_search_again(run):
    resumed = run.train().stopped_after(9)
    resumed = resumed.but({"minbert.curve_examples": 3}, resumed.output.name).train(resume=True)
    assert resumed.metrics["train"]["model_step"] >= 10
    assert "was the best on other dev examples" in notes(resumed)


def test_damaged_best_weights_are_found(run):
    run = run.train().stopped_after(10)
    (run.output / "checkpoints/step-10/best.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"best\.safetensors has changed"):
        run.prepare(resume=True)
