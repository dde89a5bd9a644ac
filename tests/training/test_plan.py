from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.training.plan import share_steps
from tests.training.jobs import assert_same_run


@given(st.integers(1, 500), st.lists(st.integers(1, 10_000), min_size=1, max_size=5))
def test_max_steps_is_shared_out_whole(total, lengths):
    shares = share_steps(total, lengths)
    assert sum(shares) == total and shares[-1] > 0
    assert total < len(lengths) or min(shares) > 0


def test_max_steps_keeps_the_stages_proportions():
    assert share_steps(12, [100, 200, 300]) == [2, 4, 6]


@pytest.mark.parametrize("stages", [[{}], [{"tasks": ["quora"]}, {"objective": "mlm"}, {}]])
def test_max_tokens_is_nearly_used_up_and_never_passed(run, stages):
    run = run.but({"minbert.stages": stages, "minbert.max_steps": None})
    run = run.but({"minbert.max_tokens": 6000}).train()
    assert 0.9 * 6000 < sum(run.logged("tokens")) == run.metrics["train"]["tokens"] <= 6000


def test_the_shorter_of_max_steps_and_max_tokens_holds(run):
    for tokens, steps in ((10**12, {6}), (500, {1, 2, 3, 4, 5})):
        (plan,) = run.but({"minbert.max_tokens": tokens}, str(tokens)).prepare().plans
        assert len(plan.steps) in steps


@pytest.mark.parametrize(
    ("dropout", "head_dropout", "expected"),
    [(None, 0.3, (0.1, 0.3)), (0.2, None, (0.2, 0.2)), (0.2, 0, (0.2, 0))],
)
def test_head_dropout_leaves_the_encoder_alone(run, dropout, head_dropout, expected):
    settings = {"minbert.dropout": dropout, "minbert.head_dropout": head_dropout}
    model = run.but(settings).prepare().model
    for part, rate in zip((model.bert, model.heads), expected, strict=True):
        assert {each.p for each in part.modules() if isinstance(each, torch.nn.Dropout)} == {rate}


def test_layers_keeps_the_first_ones(run, tiny_bert):
    run = run.but({"minbert.layers": 1, "minbert.trainable": ["heads.*"]}).train()
    kept, whole = map(transformers.AutoModel.from_pretrained, (run.output / "model", tiny_bert))
    torch.testing.assert_close(
        kept.encoder.layer.state_dict(), whole.encoder.layer[:1].state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("scheduled", [False, True])
def test_each_layer_moves_less_than_the_one_above(run, scheduled):
    """Without weight decay, Adam's first step moves a weight by its rate."""
    settings = {"minbert.layer_lr_decay": 0.5, "minbert.lr": 0.008, "minbert.weight_decay": 0}
    if scheduled:
        rates = {"warmup_min_lr": 0.008, "warmup_max_lr": 0.008}
        settings["scheduler"] = {"type": "WarmupLR", "params": rates}
    run = run.but(settings | {"minbert.max_steps": 1})
    start, end = run.but({}, "start").prepare().model.state_dict(), run.train().weights
    parts = "heads.", "bert.encoder.layer.1.", "bert.encoder.layer.0.", "bert.embeddings."
    moves = [
        max((end[name] - start[name]).abs().max().item() for name in end if name.startswith(part))
        for part in parts
    ]
    assert moves == pytest.approx([0.008, 0.004, 0.002, 0.001], rel=1e-3)


@pytest.mark.parametrize(
    ("decay", "factors"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464]), ("none", [1] * 4)],
)
def test_the_schedule_is_fitted_to_the_steps(run, decay, factors):
    run = run.but({"minbert.lr": 1e-3, "minbert.warmup": 1 / 3, "minbert.lr_decay": decay}).train()
    assert np.array(run.logged("lr")) * 1000 == pytest.approx([1 / 3, 2 / 3, *factors], abs=1e-4)


def test_each_stage_has_its_own_tasks_and_schedule(run):
    stages = [{"tasks": ["quora"]}, {"tasks": ["sts"], "lr": 0.01}]
    run = run.but({"minbert.stages": stages, "minbert.max_steps": 4, "minbert.lr": 0.002}).train()
    assert run.logged("task") == ["quora", "quora", "sts", "sts"]
    assert run.logged("lr") == pytest.approx([0.002, 0.001, 0.01, 0.005])


def test_deepspeeds_scheduler_replaces_ours(run):
    params = {"warmup_max_lr": 0.004, "warmup_num_steps": 4, "warmup_type": "linear"}
    rates = run.but({"scheduler": {"type": "WarmupLR", "params": params}}).train().logged("lr")
    assert rates == sorted(rates) and rates[0] < 0.001 and rates[-1] == pytest.approx(0.004)


def test_a_proportional_epoch_reads_every_token_once(run):
    one_pass = {"minbert.max_steps": None, "minbert.epochs": 1}
    job = run.but(one_pass | {"minbert.sampling": "proportional"}).prepare()
    planned = sum(
        source.objective.lengths[rows].sum() for _, source, rows in job.plans[0].batches()
    )
    encoded = (job.tokeniser.tokenizer(*each.texts) for each in job.corpus.train.values())
    assert planned == sum(len(ids) for each in encoded for ids in each["input_ids"])


def test_oversampling_and_sampling_weights_reach_the_batches(run):
    sst = {"oversample": True, "sampling_weight": 2, "max_train_examples": 12}
    settings = {"minbert.tasks.sst": sst, "minbert.sampling": "round-robin"}
    job = run.but(settings | {"train_batch_size": 12, "minbert.max_steps": 8}).prepare()
    batches = [rows for _, source, rows in job.plans[0].batches() if source.objective.name == "sst"]
    _, counts = np.unique(job.corpus.train["sst"].labels[batches[0]], return_counts=True)
    assert len(batches) == 4 and np.ptp(counts) <= 1


@pytest.mark.parametrize("head", ["cross-encoder", "sbert"])
def test_two_passes_take_each_pair_once_in_each_order(run, head):
    quora = {"both_orders": True, "head": head, "class_weights": "balanced"}
    settings = {"minbert.tasks.quora": quora, "minbert.stages": [{"tasks": ["quora"]}]}
    job = run.but(settings | {"minbert.max_steps": None, "minbert.epochs": 2}).prepare()
    examples, tokenizer = job.corpus.train["quora"], job.tokeniser.tokenizer

    def ids(*texts):
        if head == "cross-encoder":
            return tokenizer(*texts)["input_ids"]
        return [x for text in texts for x in tokenizer(text)["input_ids"]]

    def as_read(objective, row):
        one = objective.encoded.take(np.array([row]))
        return [x for each in one.inputs for x in each.ids], one.targets[0], objective.weights[row]

    weights = len(examples) / 2 / np.bincount(examples.labels.astype(int))
    expected = sorted(
        (ids(*pair[::way]), label, pytest.approx(weights[int(label)]))
        for pair, label in zip(examples.rows(), examples.labels, strict=True)
        for way in (1, -1)
    )
    batches = list(job.plans[0].batches())
    assert sorted(as_read(x.objective, row) for _, x, rows in batches for row in rows) == expected
    first_pass = np.concatenate([rows for *_, rows in batches])[: len(examples)]
    assert sorted(first_pass % len(examples)) == list(range(len(examples)))
    assert (first_pass >= len(examples)).sum() == len(examples) // 2


def test_a_run_in_both_orders_resumes_exactly(run):
    sts = {"both_orders": True, "max_train_examples": 10}
    settings = {"minbert.tasks.sts": sts, "minbert.stages": [{"tasks": ["sts"]}]}
    run = run.but(settings | {"minbert.checkpoint_every": 3}).train()
    assert_same_run(run.stopped_after(3).train(resume=True), run)


@pytest.mark.parametrize("source", ["tiny_bert", "tiny_roberta"])
def test_the_masked_word_loss_is_that_of_transformers(run, tmp_path, source, request):
    run = replace(run, model=request.getfixturevalue(source))
    (text := tmp_path / "text.txt").write_text(
        "a man is <pad> slicing an onion .\nhow can i swim ?\n"
    )
    stage = {"objective": "mlm", "text_files": [str(text)], "mask_rate": 0.4}
    job = run.but({"minbert.stages": [stage]}).prepare()
    objective, rows = job.plans[0].sources[0].objective, np.arange(2)
    corrupted, chosen = objective.masker(objective.texts, [[0, 5, row] for row in rows])
    labels = np.full_like(corrupted.ids, -100)
    labels[chosen] = objective.texts.ids[chosen]

    def padded(values, padding):
        split = torch.from_numpy(values).long().split(corrupted.lengths.tolist())
        return torch.nn.utils.rnn.pad_sequence(split, batch_first=True, padding_value=padding)

    stock = transformers.AutoModelForMaskedLM.from_pretrained(run.model)
    mask = padded(np.ones_like(labels), 0)
    expected = stock(padded(corrupted.ids, 0), mask, labels=padded(labels, -100)).loss
    torch.testing.assert_close(objective.loss(job.model.eval(), rows, rows, 5), expected)


def test_the_seed_fixes_the_run(run):
    first, again = run.train(), run.but({}, "again").train()
    torch.testing.assert_close(again.weights, first.weights, rtol=0, atol=0)
    assert run.but({"minbert.seed": 1}).train().logged("loss") != first.logged("loss")
