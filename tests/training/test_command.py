"""The train command, as users meet it."""

import json
import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minbert_fast import Predictor
from minbert_fast.course.tasks import SAMPLE
from minbert_fast.errors import InputError
from minbert_fast.report.run_files import read_history, read_predictions
from minbert_fast.storing import as_json
from tests.training.jobs import EXACT, assert_refused, launch
from tests.training.plain import Plain, assert_trains_as_plain_pytorch


@pytest.mark.draws_page
def test_a_run_writes_what_the_manual_says(run, command):
    result = command("--max-steps=3", "--set=minbert.checkpoint_every=2")
    assert result.exit_code == 0
    for said in ("scores mean nothing", "back end: ", "tokens/s", " left"):
        assert said in result.stderr
    dev, train = (json.loads(result.stdout)[key] for key in ("dev", "train"))
    scores = dev["sst"]["accuracy"], dev["quora"]["accuracy"], (dev["sts"]["pearson"] + 1) / 2
    assert dev["overall"] == pytest.approx(sum(scores) / 3)
    assert (train["steps"], train["resumed_from"], train["zero_stage"]) == (3, 0, 1)
    assert train["tokens"] == sum(run.logged("tokens"))
    assert train["tokens_per_second"] == train["tokens"] / train["seconds"]
    assert (run.metrics["dev"], run.metrics["train"]) == (dev, train)
    assert (run.output / "report.html").is_file() and (run.output / "checkpoints/step-2").is_dir()


def test_stock_transformers_gives_the_saved_models_predictions(run):
    run = run.but(EXACT | {"zero_optimization.stage": 3}).train()
    stock = Plain(run.but({}, "stock").prepare()).eval()
    stock.load_state_dict(run.weights)
    stock.bert = transformers.AutoModel.from_pretrained(run.output / "model")
    stock.job.tokeniser.tokenizer = transformers.AutoTokenizer.from_pretrained(run.output / "model")
    sts = read_predictions(run.output)["sts"]
    scores = stock.heads["sts"](stock.pool("cls", *map(list, zip(*sts.texts, strict=True))))
    assert scores[:, 0].tolist() == pytest.approx(sts.outcome.predictions, abs=1e-4)


def test_tensorboard_gets_the_losses_and_the_dev_curves(run):
    run = run.but({"minbert.sampling": "round-robin", "minbert.eval_every": 2}).train()
    events = EventAccumulator(str(run.output / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("loss/sst")] == pytest.approx(run.logged("loss")[::3])
    curve = read_history(run.output)["dev_curve"]
    assert (
        [e.step for e in events.Scalars("dev/overall")] == [p["step"] for p in curve] == [2, 4, 6]
    )


def test_training_learns_the_sample(run):
    settings = {"minbert.lr": 5e-3, "minbert.max_steps": 120, "minbert.dropout": 0}
    run = run.but(settings | {"minbert.tasks": {"quora": None, "sts": None}}).train()
    assert run.logged("loss")[0] > 1.4 and run.logged("loss")[-1] < 0.5
    assert list(run.metrics["dev"]) == ["sst", "overall"]


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.slow
def test_a_forced_back_end_trains_the_same(run, backend, monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", backend)
    tasks = {"sst": {"max_dev_examples": 1}, "quora": None, "sts": None}
    settings = {"minbert.max_steps": 2, "train_batch_size": 2, "minbert.tasks": tasks}
    run = run.but(EXACT | settings).train()
    assert run.metrics["train"]["backend"] == backend
    assert_trains_as_plain_pytorch(run)


def test_apex_is_used_where_it_imports(run, monkeypatch):
    stepped = []

    def fused_adam(*args, **options):
        optimizer = torch.optim.AdamW(*args, **options)
        optimizer.register_step_post_hook(lambda own, *_: stepped.append(bool(own.state)))
        return optimizer

    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=fused_adam))
    assert_trains_as_plain_pytorch(run.but(EXACT | {"minbert.optimizer": "apex"}).train())
    assert stepped and all(stepped)


def test_a_run_that_diverges_stops(run):
    with pytest.raises(InputError, match="5 steps in a row with a gradient that is not finite"):
        run.but({"minbert.lr": 1e30, "minbert.max_steps": 20}).train()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config=gone.json", "gone.json: no such file"),
        ("--data=gone", "gone: no such folder"),
        ("--set=minbert.rate=1", "minbert.rate: unknown setting"),
        ("--set=zero_optimization.stge=1", "zero_optimization.stge: unknown setting"),
        ("--set=zero_optimization.stage=4", "expected 0, 1, 2 or 3"),
        ("--set=minbert.layers=3", "minbert.layers is 3; "),
        ("--set=minbert.max_tokens=9", "minbert.max_tokens is 9, and one step takes"),
        ("--set=minbert.max_length=65", "the model's limit is 64"),
        ('--set=minbert.trainable=["head.*"]', 'pattern "head.*" matches no parameter'),
        ("--set=zero_optimization.offload_optimizer.device=nvme", "device is nvme"),
        ("--set=zero_optimization.offload_param.device=cpu", "offload_param needs ZeRO stage 3"),
        ("--set=bf16.bf16_optimizer_states=true", "bf16.bf16_optimizer_states is not supported"),
        ('--set=scheduler={"type":"WarmupLR","params":{"steps":1}}', "argument 'steps'"),
        ("--label=stars", "needs --train"),
        ("--max-steps=0", "max_steps is 0"),
        ("--model=./no/such/model", "model ./no/such/model is not a folder here"),
    ],
)
def test_a_bad_flag_gets_one_line(run, command, flag, cause):
    assert_refused(command(flag), cause)
    assert not run.output.exists()


def test_graph_replay_refuses_zero_stage_3(command):
    refusal = command("--set=minbert.graph_replay=true", "--set=zero_optimization.stage=3")
    assert_refused(refusal, "graph_replay needs ZeRO stage 0 to 2")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU replays them")
def test_graph_replay_on_a_cpu_warns_and_trains(run):
    with pytest.warns(UserWarning, match="graph_replay has no effect"):
        assert_trains_as_plain_pytorch(run.but(EXACT | {"minbert.graph_replay": True}).train())


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
def test_graph_replay_trains_the_same(run, stage, accumulation):
    settings = {"zero_optimization.stage": stage, "gradient_accumulation_steps": accumulation}
    assert_trains_as_plain_pytorch(
        run.but(EXACT | settings | {"minbert.graph_replay": True}).train()
    )


def test_a_missing_apex_gets_one_line(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    assert_refused(command("--set=minbert.optimizer=apex"), "NVIDIA Apex does not import")


def test_bad_data_gets_one_line(command, tmp_path):
    data = shutil.copytree(SAMPLE, tmp_path / "data")
    (data / "sts-dev.csv").write_text("sentence1\tsentence2\tsimilarity\na\tb\tmany\n")
    cause = (
        'sts-dev.csv, line 2: similarity is "many"; expected a number from 0 to 5; --ignore-label'
    )
    assert_refused(command(f"--data={data}"), cause)
    (data / "quora-train.csv").unlink()
    assert_refused(command(f"--data={data}"), "quora-train.csv: no such file")


def test_an_unusable_model_gets_one_line(run, command, tmp_path):
    model = shutil.copytree(run.model, tmp_path / "model", ignore=shutil.ignore_patterns("token*"))
    assert_refused(command(f"--model={model}"), "has no tokenizer files")
    transformers.GPT2Config().save_pretrained(model)
    assert_refused(command(f"--model={model}"), "it is a gpt2, not a text encoder")


def test_roberta_trains_as_in_plain_pytorch(run, tiny_roberta):
    settings = {"minbert.tasks.sts": {"head": "cosine"}, "minbert.activation_checkpointing": True}
    run = replace(run, model=tiny_roberta).but(EXACT | settings).train()
    assert_trains_as_plain_pytorch(run)
    assert transformers.AutoConfig.from_pretrained(run.output / "model").architectures == [
        "RobertaModel"
    ]


def test_robertas_first_two_positions_hold_no_token(command, tiny_roberta):
    refusal = command(f"--model={tiny_roberta}", "--set=minbert.max_length=301")
    assert_refused(refusal, "the model's limit is 300")


@pytest.mark.slow
def test_two_ranks_refuse_with_one_line_between_them(run):
    run = run.but({"train_batch_size": 20, "train_micro_batch_size_per_gpu": 4})
    done = launch(2, "train.py", *run.flags)
    assert done.returncode and "Traceback" not in done.stderr + done.stdout
    assert done.stderr.count("error: train_batch_size 20") == 1


def test_a_model_that_predicts_nan_is_not_written(run, command):
    result = command("--max-steps=3", "--set=minbert.lr=1e30")
    assert (result.exit_code, result.stdout) == (1, "") and "training diverged" in result.stderr
    assert not (run.output / "model").exists() and not (run.output / "metrics.json").exists()


def test_json_has_null_for_what_is_not_finite():
    content = {"loss": [1.5, float("nan"), -float("inf")], "text": "NaN"}
    assert as_json(content) == '{"loss": [1.5, null, null], "text": "NaN"}'


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077])
def test_files_follow_the_umask(run, umask):
    before = os.umask(umask)
    try:
        run = run.but({"minbert.checkpoint_every": 3, "minbert.tasks.sst.pooling": "mean"}).train()
        Predictor(run.output / "model").export(run.output / "stock", "sst")
    finally:
        os.umask(before)
    for path in run.output.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path
