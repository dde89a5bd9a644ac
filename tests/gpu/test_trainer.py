"""Whole runs on a GPU. The plain PyTorch that judges them runs on the host."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from minbert_fast import Predictor, train
from minbert_fast.errors import FallbackWarning, InputError
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.ops import recording
from tests import needs
from tests.gpu.pretend import T4, deepspeed_on
from tests.training.conftest import no_page, run  # noqa: F401
from tests.training.jobs import EXACT, assert_same_run
from tests.training.plain import assert_trains_as_plain_pytorch, train_plainly
from tests.training.scenarios import BI_ENCODERS, ZERO
from tests.updates import assert_same_updates

# Triton's interpreter is slow, so batches are small, and dev is one example of each task.
FEW = {task: {"max_train_examples": 4, "max_dev_examples": 2} for task in ("sst", "quora", "sts")}
BRIEF = EXACT | {"train_batch_size": 2, "minbert.layers": 1, "minbert.tasks": FEW}
REPLAYED = {"minbert.graph_replay": True}
EAGER = {"minbert.graph_replay": False}
FP16 = {"minbert.precision": "fp16"}


@pytest.fixture
def brief(run):  # noqa: F811
    return replace(run, config=None, is_fixed=True).but(BRIEF)


@pytest.fixture
def zero_on_gpu(on_gpu):
    needs.package("deepspeed")
    return on_gpu if on_gpu is nullcontext else lambda: deepspeed_on(on_gpu.__self__)


def with_heads(**heads):
    return {"minbert.tasks": {task: few | heads.get(task, {}) for task, few in FEW.items()}}


def assert_follows_fp32(run):  # noqa: F811
    exact = train_plainly(run.but({"minbert.precision": "fp32"}, "exact"))
    assert run.metrics["train"]["precision"] == "fp16" and not run.metrics["train"]["skipped_steps"]
    # fp16 rounds by 0.05%, and a few dozen roundings lie behind each gradient.
    assert_same_updates(run.weights, exact.weights, exact.start, tolerance=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        EAGER,
        {},
        {"gradient_accumulation_steps": 2},
        REPLAYED
        | with_heads(
            sst={"pooling": "pooler", "loss": "ordinal", "loss_weight": 0.5},
            quora={"head": "sbert"},
            sts={"head": "cosine", "pooling": "max"},
        ),
        REPLAYED | {"minbert.stages": [{"trainable": ["heads.*"]}, {"tasks": ["sst"]}]},
    ],
    ids=["eager", "replayed", "replayed encoder", "replayed bi-encoders", "replayed stages"],
)
@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
def test_the_plain_engine_gives_plain_pytorchs_result(on_gpu, brief, settings):
    with on_gpu():
        done = brief.but(settings).train()
    assert done.metrics["train"]["device"] == "cuda"
    assert_trains_as_plain_pytorch(done)


def test_a_replayed_run_resumes_exactly(on_gpu, brief):
    settings = {"minbert.checkpoint_every": 2, "minbert.max_steps": 4, "minbert.dropout": 0.1}
    with on_gpu():
        unbroken = brief.but(REPLAYED | settings).train()
        assert_same_run(unbroken.stopped_after(2).train(resume=True), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"minbert.optimizer": "torch"}, "only the encoder, because the optimizer"),
        ({"minbert.proximal_radius": 0.05}, "only the encoder, because proximal_radius"),
        (with_heads(quora={"ranking_weight": 1}), "only the encoder, because .* a ranking loss"),
        ({}, "only the encoder, because 1 shapes"),
    ],
)
def test_a_step_that_no_graph_can_hold_says_so(pretend, brief, monkeypatch, settings, cause):
    monkeypatch.setattr(recording, "MOST_GRAPHS", 1 if "shapes" in cause else 9)
    with pretend().installed(), pytest.warns(FallbackWarning, match=cause):
        done = brief.but(REPLAYED | settings | {"minbert.max_steps": 3}).train()
    assert_trains_as_plain_pytorch(done)


@pytest.mark.slow
def test_a_t4_takes_fp16_by_itself(pretend, brief, capsys):
    with pretend(T4).installed(), pytest.warns(FallbackWarning):
        done = replace(
            brief, settings={k: v for k, v in BRIEF.items() if k != "bf16.enabled"}
        ).train()
    assert (
        "fp16 autocast; back end: triton (sm_75, with torch's attention)" in capsys.readouterr().err
    )
    assert_follows_fp32(done)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_in_fp16(zero_on_gpu, brief, stage):
    with zero_on_gpu():
        done = brief.but(
            FP16 | {"zero_optimization": ZERO[stage], "minbert.checkpoint_every": 6}
        ).train()
    assert_follows_fp32(done)
    state = json.loads((done.output / "checkpoints/step-6/state.json").read_text())
    assert state["counters"]["loss_scale"]["cur_scale"] == 2**10


@pytest.mark.parametrize("stage", [1, 2])
def test_fp16_that_never_recovers_ends_in_our_message(zero_on_gpu, brief, monkeypatch, stage):
    forward = MultitaskModel.forward
    monkeypatch.setattr(MultitaskModel, "forward", lambda *x: forward(*x) * torch.inf)
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    with zero_on_gpu(), pytest.raises(InputError, match="20 steps in a row"):
        brief.but(FP16 | {"zero_optimization.stage": stage, "minbert.max_steps": 30}).train()


@pytest.mark.parametrize("stage", [None, 0, 1, 3])
def test_every_objective_resumes_and_gives_the_hosts_result(zero_on_gpu, run, monkeypatch, stage):  # noqa: F811
    stages = [{"objective": "mlm"}, {"objective": "ranking"}, {}]
    settings = {"minbert.stages": stages, "minbert.tasks": BI_ENCODERS, "minbert.max_steps": 12}
    settings |= {"minbert.checkpoint_every": 10, "minbert.eval_every": 2}
    settings |= {} if stage is None else {"zero_optimization": ZERO[stage]}
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    with zero_on_gpu():
        unbroken = replace(run, config=None, is_fixed=True).but(EXACT | settings).train()
        resumed = unbroken.stopped_after(10).train(resume=True)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    on_host = replace(unbroken.but({}, "host"), settings=EXACT | settings)
    on_host.settings.pop("zero_optimization", None)
    start = on_host.but({}, "start").prepare().model.state_dict()
    assert_same_updates(resumed.weights, on_host.train().weights, start)


def test_a_predictor_takes_the_gpu_and_answers_as_on_the_host(on_gpu, brief):
    with on_gpu():
        folder, texts = (
            brief.but({"minbert.max_steps": 1}).train().output / "model",
            ["a film", "no"],
        )
        predictor = Predictor(folder)
        found = predictor.embed(texts), predictor.predict(texts, task="sst")
        assert predictor._runner.model.device.type == "cuda"
    on_host = Predictor(folder, device="cpu")
    assert found[0] == pytest.approx(on_host.embed(texts), abs=1e-5)
    assert list(found[1]) == list(on_host.predict(texts, task="sst"))


def exported(predictor, folder, form):
    predictor.export(folder, format=form)
    return (folder / {"stock": "model.safetensors", "onnx": "model.onnx"}[form]).read_bytes()


@pytest.fixture
def several_labels(tiny_bert, tmp_path, monkeypatch):
    rows = [{"text": "a film", "label": ["a", "b"]}, {"text": "no", "label": ["a"]}] * 8
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    train(rows, dev=rows, model=tiny_bert, max_steps=1, output=tmp_path / "run")
    return tmp_path / "run" / "model"


def test_a_predictor_on_a_gpu_exports_as_on_the_host(on_gpu, several_labels, tmp_path):
    expected = exported(Predictor(several_labels, device="cpu"), tmp_path / "host", "stock")
    with on_gpu():
        predictor = Predictor(several_labels)
        assert exported(predictor, tmp_path / "card", "stock") == expected
        assert predictor._runner.model.device.type == "cuda"


@pytest.mark.gpu
def test_a_predictor_on_a_gpu_exports_to_onnx(several_labels, tmp_path):
    needs.package("onnxscript")
    assert exported(Predictor(several_labels), tmp_path / "graph", "onnx")  # It checks itself.


def test_with_offload_the_first_line_names_the_hosts_optimizer(zero_on_gpu, brief, capsys):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    with zero_on_gpu():
        done = brief.but({"zero_optimization": zero, "minbert.max_steps": 2}).train()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "optimizer:" in line]
    assert "back end: triton" in line and "optimizer: FusedAdamW (cpu: " in line
    assert line.endswith("; graph replay")
    assert_trains_as_plain_pytorch(done)


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_the_automatic_recipe_gives_the_same_model_when_replayed(brief, on_gpu, weights):
    settings = with_heads(sst={"class_weights": weights}) | {"minbert.precision": "fp32"}
    with on_gpu():
        eager = replace(brief, is_fixed=False).but(settings | EAGER, "eager").train()
        replayed = eager.but(REPLAYED, "replayed").train()
    assert replayed.metrics["train"]["device"] == "cuda"
    assert replayed.logged("loss") == pytest.approx(eager.logged("loss"), rel=1e-3)
