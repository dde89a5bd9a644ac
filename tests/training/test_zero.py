"""Real DeepSpeed engines against plain PyTorch."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from minbert_fast.report.run_files import read_predictions
from minbert_fast.training.ranking import ranking_loss
from tests import needs
from tests.models import ROOT
from tests.training.jobs import EXACT, assert_same_run, launch
from tests.training.overfitting import assert_keeps_the_best, overfitting
from tests.training.plain import assert_trains_as_plain_pytorch, train_plainly
from tests.training.scenarios import MLM, RESUMED, SCENARIOS, scenario, with_nan_in_the_last_group
from tests.updates import assert_same_updates

pytestmark = pytest.mark.slow


every_stage = pytest.mark.parametrize("stage", range(4))


@pytest.fixture(scope="module")
def two_ranks(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    with patch("minbert_fast.report.page.write_page"):
        alone = scenario("clipped-zero1", tiny_bert, folder).but(RESUMED, "alone").train()
    for stage in range(4):
        alone.stopped_after(2, f"saved-zero{stage}-from-one")
    overfitting(folder)
    done = launch(2, "--module", "tests.training.scenarios", tiny_bert, folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return lambda name: scenario(name, tiny_bert, folder)


def starting_weights(run):
    return dict(run.but({}, f"{run.output.name}-start").prepare().model.state_dict())


def test_train_py_on_two_ranks_takes_plain_pytorchs_clipped_steps(run):
    run = run.but(EXACT)
    done = launch(2, "train.py", *run.flags)
    assert done.returncode == 0, done.stderr
    plain = train_plainly(run)
    assert min(plain.norms) < EXACT["gradient_clipping"] < max(plain.norms) / 10
    assert_trains_as_plain_pytorch(run, plain)
    (printed,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert printed["dev"] == run.metrics["dev"] and printed["train"]["ranks"] == 2


def test_thirty_steps_equal_stock_transformers_with_torchs_adamw(run):
    settings = {"bf16.enabled": False, "minbert.dropout": 0, "minbert.lr": 1e-3}
    assert_trains_as_plain_pytorch(run.but(settings | {"minbert.max_steps": 30}).train())


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_rank_and_two_give_plain_pytorchs_result(name, two_ranks, tiny_bert, tmp_path):
    one, two = scenario(name, tiny_bert, tmp_path).train(), two_ranks(name)
    plain = train_plainly(one)
    assert_trains_as_plain_pytorch(one, plain)
    assert_trains_as_plain_pytorch(two, plain)
    assert two.logged("task") == one.logged("task")
    for task, predictions in read_predictions(one.output).items():
        losses = read_predictions(two.output)[task].outcome.losses
        assert losses == pytest.approx(predictions.outcome.losses, rel=1e-3, abs=1e-4)


def test_stage_1s_reduce_scatter_gives_plain_pytorchs_result(two_ranks):
    assert_trains_as_plain_pytorch(two_ranks("reduce-scatter"))


@every_stage
def test_two_ranks_resume_exactly(two_ranks, stage):
    resumed = two_ranks(f"saved-zero{stage}-resumed")
    assert resumed.metrics["train"]["resumed_from"] == 2
    assert_same_run(resumed, two_ranks(f"saved-zero{stage}"))


@every_stage
def test_two_ranks_keep_the_best_point(two_ranks, stage):
    assert_keeps_the_best(two_ranks(f"best-zero{stage}"))


@every_stage
def test_resuming_on_another_number_of_ranks_and_another_stage(two_ranks, stage):
    down = two_ranks(f"saved-zero{stage}").stopped_after(2, f"saved-zero{stage}-to-one")
    down = down.but({"zero_optimization": {"stage": 3 - stage}}, down.output.name)
    for run in (down.train(resume=True), two_ranks(f"saved-zero{stage}-from-one")):
        assert run.metrics["train"]["resumed_from"] == 2
        assert_trains_as_plain_pytorch(run)


@pytest.mark.parametrize(
    ("name", "stage"), [("zero0", 0), ("ds", 1), ("zero2", 2), ("zero3", 3), ("offload", 2)]
)
def test_each_bundled_zero_config(run, name, stage):
    run = replace(run, config=ROOT / "configs" / f"{name}.json").but(EXACT).train()
    assert run.metrics["train"]["zero_stage"] == stage
    assert_trains_as_plain_pytorch(run)


def test_a_config_written_for_transformers(run, tmp_path):
    def auto(*keys):
        return dict.fromkeys(keys, "auto")

    schedule = auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    zero = {"stage": 3, "overlap_comm": True, "sub_group_size": 1e9}
    zero |= auto("reduce_bucket_size", "stage3_prefetch_bucket_size")
    config = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule | {"warmup_type": "linear"}},
        "zero_optimization": zero | {"offload_optimizer": {"device": "cpu", "pin_memory": True}},
        **auto("gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"),
    }
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    run = replace(run, config=path).but({"minbert.lr": 0.004, "minbert.warmup": 1 / 3})
    # DeepSpeed's schedulers run one step behind.
    assert run.train().logged("lr") == pytest.approx([0, 0, 0.002, 0.004, 0.003, 0.002])


@every_stage
def test_three_dev_rows_count_once_each(two_ranks, stage):
    dev = two_ranks(f"few-rows-zero{stage}").metrics["dev"]
    assert [dev[task]["examples"] for task in ("sst", "quora", "sts")] == [3, 3, 3]


@every_stage
def test_a_stage_moves_exactly_the_parameters_that_it_names(run, stage):
    patterns = ["bert.encoder.layer.1.output.*", "heads.sts.*"]
    run = run.but({"zero_optimization.stage": stage, "minbert.trainable": patterns}).train()
    start = starting_weights(run)
    moved = {name for name, weight in run.weights.items() if not torch.equal(weight, start[name])}
    modules = "bert.encoder.layer.1.output.dense", "bert.encoder.layer.1.output.LayerNorm"
    modules += ("heads.sts.output",)
    assert moved == {f"{module}.{kind}" for module in modules for kind in ("weight", "bias")}


@every_stage
def test_a_head_that_is_idle_for_100_steps_stays_as_it_was(run, stage, monkeypatch):
    def sst_once_then_sts(sizes, batches, weights, steps, rng):
        return [0] + [2] * (steps - 1)

    monkeypatch.setattr("minbert_fast.training.plan.SAMPLERS", {"round-robin": sst_once_then_sts})
    settings = {"zero_optimization.stage": stage, "minbert.warmup": 0, "minbert.lr_decay": "none"}
    run = run.but(EXACT | settings)
    short, long = (run.but({"minbert.max_steps": n}, str(n)).train().weights for n in (1, 101))
    start, sst, quora = (
        starting_weights(run),
        "heads.sst.output.weight",
        "heads.quora.output.weight",
    )
    assert torch.equal(long[sst], short[sst]) and not torch.equal(long[sst], start[sst])
    assert torch.equal(long[quora], start[quora])


@every_stage
def test_a_nan_in_the_last_group_moves_no_group(run, two_ranks, stage):
    one = with_nan_in_the_last_group(run.but(EXACT | {"zero_optimization.stage": stage}))
    start = starting_weights(one)
    for each in (one, two_ranks(f"nan-zero{stage}")):
        assert each.metrics["train"]["skipped_steps"] == 1
        torch.testing.assert_close(each.weights, start, rtol=0, atol=0)


@every_stage
@pytest.mark.parametrize("bf16", [False, True])
def test_the_projection_bounds_the_whole_update(run, stage, bf16):
    settings = {"zero_optimization.stage": stage, "bf16.enabled": bf16, "minbert.max_steps": 1}
    run = run.but(EXACT | settings | {"minbert.proximal_radius": 0.01}).train()
    start = starting_weights(run)
    update = torch.cat([(weight - start[name]).flatten() for name, weight in run.weights.items()])
    assert update.norm().item() == pytest.approx(0.01, rel=1e-3)


@every_stage
def test_masked_words_on_two_ranks_equal_one(run, two_ranks, stage):
    one, two = run.but(EXACT | MLM).train(), two_ranks(f"mlm-zero{stage}")
    assert two.logged("loss") == pytest.approx(one.logged("loss"), rel=1e-4)
    assert_same_updates(two.weights, one.weights, starting_weights(one))


@every_stage
def test_bf16_follows_fp32_and_exports_its_master_weights(run, two_ranks, stage):
    ours, plain = two_ranks(f"bf16-zero{stage}"), train_plainly(run.but(EXACT))
    assert ours.metrics["train"]["precision"] == "bf16"
    # bf16 rounds by up to 0.4%, and a few dozen roundings lie behind each gradient.
    assert_same_updates(ours.weights, plain.weights, plain.start, tolerance=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_on_a_gpu_follow_fp32(run, precision):
    needs.package("deepspeed")
    # A loss scale that starts low, so that no step is skipped.
    options = {"enabled": True} | ({"initial_scale_power": 8} if precision == "fp16" else {})
    ours = run.but(EXACT | {precision: options}, precision).train()
    plain = train_plainly(run.but(EXACT))
    assert ours.metrics["train"]["precision"] == precision
    assert_same_updates(ours.weights, plain.weights, plain.start, tolerance=0.1)


def test_the_ranking_loss_takes_negatives_from_all_ranks(two_ranks):
    folder = two_ranks("any").output.parent
    parts = [torch.load(folder / f"ranking-{rank}.pt") for rank in range(2)]
    losses, grads = map(torch.cat, zip(*parts, strict=True))
    assert losses.tolist() == pytest.approx([0.7437] * 4, abs=1e-4)
    vectors = torch.eye(4, requires_grad=True)
    ranking_loss(vectors, vectors, torch.arange(8).view(4, 2), 1).sum().backward()
    torch.testing.assert_close(grads, vectors.grad)
