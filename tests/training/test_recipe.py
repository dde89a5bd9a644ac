"""The recipe that fits itself, and the scores that go with it."""

import json
import shutil
import signal
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from minbert_fast import InputError
from minbert_fast.report.run_files import read_history, read_predictions
from minbert_fast.training import head_fits
from minbert_fast.training.best import BestPoint
from minbert_fast.training.stopping import StopRequests
from minbert_fast.training.storage.checkpoints import Progress
from tests.models import ROOT
from tests.training.jobs import EXACT, Run, assert_same_run, launch
from tests.training.own import WORDS, notes, table
from tests.updates import assert_same_updates

THREE, RARE = {"film": 20, "man": 20, "dog": 20}, {"man": 190, "dog": 10}


@pytest.fixture
def run(tiny_bert, tmp_path):
    table(THREE, noise=0.2).to_csv(path := tmp_path / "own.csv", index=False)
    return Run(tiny_bert, tmp_path / "run", {"minbert.tasks.task.train": str(path)}, config=None)


def chosen(run, rows, settings=None):
    data = table({"man": rows // 2, "dog": rows // 2})
    data["text"] += " " + data.index.astype(str)  # So that no row repeats.
    data.to_csv(run.settings["minbert.tasks.task.train"], index=False)
    unlimited = {"minbert.max_steps": None, "train_batch_size": 32}
    return run.but(unlimited | (settings or {}), f"chosen-{rows}").prepare().config.settings


@pytest.mark.parametrize(
    ("rows", "epochs", "refit"),
    [(40, 20, True), (800, 5, True), (2000, 3, False), (30_000, 1, False)],
)
def test_a_smaller_file_gets_more_passes(run, rows, epochs, refit):
    settings = chosen(run, rows)
    assert (settings.epochs, settings.refit) == (epochs, refit)
    assert settings.fit_heads and settings.keep_best and settings.patience


def test_a_deeper_model_gets_a_lower_rate(run, tiny_bert, tmp_path):
    deep = shutil.copytree(tiny_bert, tmp_path / "deep")
    config = transformers.AutoConfig.from_pretrained(deep, num_hidden_layers=24)
    transformers.BertModel(config).save_pretrained(deep)
    low, high = chosen(replace(run, model=deep), 40), chosen(run, 42)
    assert low.lr < high.lr / 2 and low.layer_lr_decay > high.layer_lr_decay


def test_a_setting_always_wins(run):
    given = {
        "epochs": 2,
        "lr": 0.5,
        "layer_lr_decay": 1,
        "fit_heads": False,
        "refit": False,
        "eval_every": 0,
        "keep_best": False,
    }
    own = {"pooling": "max", "metric": "auc", "threshold": 0.3}
    settings = chosen(
        run,
        40,
        {f"minbert.{key}": x for key, x in given.items()}
        | {f"minbert.tasks.task.{key}": x for key, x in own.items()},
    )
    assert {key: getattr(settings, key) for key in given} == given and settings.patience is None
    assert settings.tasks["task"].model_dump(include={*own, "hidden_layers"}) == own | {
        "hidden_layers": 0
    }


def test_a_config_keeps_its_recipe_and_says_that_it_is_short(train):
    run = train(table(THREE), config=ROOT / "configs/ds.json")
    spec = json.loads((run.folder / "model/minbert.json").read_bytes())["tasks"]["task"]
    assert (spec["pooling"], spec["hidden"], run.metrics["train"]["steps"]) == ("cls", [], 2)
    assert "This config gives 2 steps, which is few for a new head" in notes(run)


def test_the_fitted_head_alone_is_a_good_model(train):
    run = train(table(THREE), dev=table(THREE, seed=1), lr=0, max_steps=2)
    assert run.metrics["train"]["model_step"] == 0 and run.metrics["dev"]["task"]["accuracy"] > 0.9
    assert "The recipe for 60 examples and 2 layers: max_steps 2, lr 0," in notes(run)
    assert not run.metrics["warnings"]


@pytest.mark.parametrize("zero", [None, 1, 3])
def test_training_that_spoils_the_model_returns_the_start(train, tiny_bert, zero):
    config = zero and {"zero_optimization": {"stage": zero}, "minbert": {"recipe": "auto"}}
    data = {"data": table(THREE), "dev": table(THREE, seed=1), "config": config}
    spoilt, start = train(**data, lr=1.0), train(**data, lr=0, max_steps=1)
    assert spoilt.metrics["train"]["model_step"] == 0 and "Stopped early" in notes(spoilt)
    for name in ("model/model.safetensors", "model/heads.safetensors"):
        torch.testing.assert_close(
            load_file(spoilt.folder / name), load_file(start.folder / name), rtol=0, atol=0
        )


@pytest.mark.parametrize(("scores", "is_over"), [([9, 5, 7, 6], False), ([9, 7, 6, 5], True)])
def test_a_dip_below_the_start_does_not_end_a_run_that_recovers(run, scores, is_over):
    progress = Progress()
    best = BestPoint(run.but({"minbert.patience": 2}).prepare(), progress)
    progress.best_step = 0
    for step, score in enumerate(scores):
        progress.dev_curve.append({"step": step, "overall": score, "task_loss": 0})
    assert best.is_out_of_patience == is_over


def test_training_starts_from_a_softer_head(run):
    def first_loss(lr):
        settings = {"minbert.lr": lr, "minbert.dropout": 0, "train_batch_size": 64}
        return run.but(settings, f"at-{lr}").train().logged("loss")[0]

    assert first_loss(1e-9) > first_loss(0)


def test_a_refit_learns_the_rows_that_were_set_aside(train):
    data = table(THREE, noise=0.3)
    with_all = train(data, dev=data, lr=0, max_steps=1).predictor.probabilities(data.text)
    refitted, unrefitted = (train(data, {"refit": x}, lr=0, max_steps=1) for x in (True, False))
    assert refitted.metrics["dev"] == unrefitted.metrics["dev"]
    assert "fitted to all 60 examples" in notes(refitted)
    assert "fitted to all" not in notes(unrefitted)
    near, far = (
        abs(x.predictor.probabilities(data.text) - with_all).mean() for x in (refitted, unrefitted)
    )
    assert near < far / 3


@pytest.mark.parametrize("lr", [1e-2, 1.0], ids=["a later step wins", "the start wins"])
def test_it_resumes_exactly(run, lr, monkeypatch):
    if lr < 1:  # A start that is easy to beat.
        monkeypatch.setattr(head_fits, "_sample", lambda rows, kind: rows.take(np.arange(2)))
    data = table(dict.fromkeys(WORDS, 50), noise=0.1)
    data.to_csv(run.settings["minbert.tasks.task.train"], index=False)
    checkpoints = {"minbert.checkpoint_every": 2, "minbert.keep_checkpoints": 3}
    run = run.but({"train_batch_size": 128, "minbert.lr": lr} | checkpoints).train()
    assert (run.metrics["train"]["model_step"] == 0) == (lr == 1)
    for step in (2, 6):
        assert_same_run(run.stopped_after(step).train(resume=True), run)


def test_a_stop_during_the_first_fit_loses_nothing(train, tmp_path):
    options = {"data": table(THREE), "max_steps": 2}
    with (
        patch.object(StopRequests, "pending", lambda _: signal.SIGINT),
        pytest.raises(KeyboardInterrupt),
    ):
        train(**options, output=tmp_path / "stopped")
    resumed = train(**options, output=tmp_path / "stopped", resume=True)
    assert resumed.metrics["dev"] == train(**options).metrics["dev"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_two_ranks_give_one_ranks_model(run, stage):
    settings = EXACT | {"minbert.keep_best": False, "minbert.tasks.task.class_weights": {"dog": 3}}
    one = run.but(settings, "one").train()
    two = run.but(settings | {"zero_optimization.stage": stage}, "two")
    result = launch(2, "train.py", *two.flags)
    assert result.returncode == 0, result.stderr
    start = run.but({}, "start").prepare().model.state_dict()
    encoders = (
        {key: x for key, x in each.items() if key.startswith("bert.")}
        for each in (two.weights, one.weights, start)
    )
    assert_same_updates(*encoders)
    assert two.metrics["dev"] == one.metrics["dev"]


def test_a_rare_class_gets_a_threshold_that_is_stored_used_and_exported(train, tmp_path):
    dev = table({"man": 380, "dog": 20}, seed=1, noise=0.2)
    run = train(table(RARE, noise=0.2), dev=dev, max_steps=2)
    scores, model = run.metrics["dev"]["task"], run.predictor
    assert next(iter(scores)) == "f1" and scores["threshold"] == model.threshold() < 0.45
    is_dog, said = model.probabilities(dev.text)[:, 0], model.predict(dev.text)
    assert ((is_dog >= scores["threshold"]) == (said == "dog")).all()
    assert (is_dog[said == "dog"] < 0.5).any()
    assert model.evaluate(dev.text, dev.label)["f1"] == scores["f1"]
    assert scores["f1"] > run.metrics["constant"]["task"]["scores"]["f1"]
    model.export(tmp_path / "stock")
    classify = transformers.pipeline("text-classification", str(tmp_path / "stock"))
    assert [each["label"] for each in classify(dev.text.tolist())] == said.tolist()


def test_the_metric_chooses_the_weights_and_the_curve(train):
    data = table(THREE).assign(label=lambda x: x.label.map({"film": 1.5, "man": 20, "dog": 30}))
    run = train(data, {"eval_every": 1}, dev=data, metric="rmse", lr=1e-2, max_steps=8)
    best = min(read_history(run.folder)["dev_curve"], key=lambda point: point["task"])
    assert run.metrics["train"]["model_step"] == best["step"]
    assert run.metrics["dev"]["task"]["rmse"] == best["task"]
    assert read_predictions(run.folder)["task"].task.metric.name == "rmse"


def test_a_model_that_learns_nothing_gets_a_warning(train, capsys):
    run = train(table(THREE, noise=1), dev=table(THREE, 1, noise=1), max_steps=2)
    (warning,) = run.metrics["warnings"]
    printed = capsys.readouterr().err
    assert "better than a constant answer" in warning
    assert warning in printed and warning in notes(run)
    assert 'Always answering "dog" gives accuracy 0.333' in printed


@pytest.mark.parametrize("weights", ["balanced", {"DOG": 19}])
def test_class_weights_make_a_rare_class_count_as_much(train, weights):
    def mean_probability(settings):
        data = table(RARE).assign(text="a film")
        run = train(data, settings, dev=data, lr=0, max_steps=1)
        return run.predictor.probabilities(["a film"])[0, 0]

    assert mean_probability({}) == pytest.approx(0.05, abs=0.01)
    assert mean_probability({"tasks.task.class_weights": weights}) == pytest.approx(0.5, abs=0.01)


def test_class_weights_scale_each_examples_loss(run):
    def first_loss(weights):
        settings = {
            "train_batch_size": 64,
            "minbert.fit_heads": False,
            "minbert.dropout": 0,
            "minbert.lr": 0,
            "minbert.tasks.task.class_weights": weights,
            "minbert.tasks.task.dev": run.settings["minbert.tasks.task.train"],
        }
        own = run.but(settings, str(bool(weights))).train()
        return own.logged("loss")[0], read_predictions(own.output)["task"].outcome

    weighted, outcome = first_loss({"dog": 10})
    assert weighted == pytest.approx(
        np.average(outcome.losses, weights=1 + 9 * (outcome.labels == 0)), rel=1e-5
    )
    assert weighted != pytest.approx(first_loss(None)[0], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"metric": "f1"},
            "metric='f1' is not a score of this run, whose scores are accuracy, macro_f1",
        ),
        ({"tasks.task.metric": "rmse"}, "metric is rmse; expected accuracy, macro_f1"),
        ({"tasks.task.threshold": 0.3}, "threshold needs two classes"),
        ({"tasks.task.class_weights": {"cat": 2}}, 'class_weights names "cat"; expected one of'),
        ({"tasks.task.pooling": "sentence"}, "needs a sentence-transformers model"),
    ],
)
def test_a_setting_that_does_not_suit_is_refused(train, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(table(THREE), settings)


@pytest.mark.draws_page
def test_the_page_has_a_row_for_each_of_many_classes(train):
    data = table({"man": 154}).assign(label=[f"<b>{x % 77}" for x in range(154)])
    page = (train(data, dev=data, max_steps=1).folder / "report.html").read_text()
    assert all(f"<tr><td><bdi>&lt;b&gt;{x}</bdi></td><td><bdi>2<" in page for x in range(77))
    assert 'alt="Precision and recall"' in page and "A constant answer" in page
