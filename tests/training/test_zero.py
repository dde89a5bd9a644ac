"""Real DeepSpeed engines against plain PyTorch."""

import json

import pytest
import torch

from minbert_fast.report.run_files import read_predictions
from minbert_fast.tasks.ranking import ranking_loss
from tests.training.jobs import EXACT, launch
from tests.training.plain import assert_trains_as_plain_pytorch, train_plainly
from tests.training.scenarios import MLM, SCENARIOS, scenario, with_nan_in_the_last_group
from tests.updates import assert_same_updates

every_stage = pytest.mark.parametrize("stage", range(4))


@pytest.fixture(scope="module")
def two_ranks(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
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
    pytest.importorskip("deepspeed")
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
