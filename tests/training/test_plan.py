from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast.training.plan import share_steps


@given(st.integers(1, 500), st.lists(st.integers(1, 10_000), min_size=1, max_size=5))
def test_max_steps_is_shared_out_whole(total, lengths):
    shares = share_steps(total, lengths)
    assert sum(shares) == total and shares[-1] > 0
    assert total < len(lengths) or min(shares) > 0


def test_max_steps_keeps_the_stages_proportions():
    assert share_steps(12, [100, 200, 300]) == [2, 4, 6]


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
    job = run.but({"minbert.max_steps": None, "minbert.sampling": "proportional"}).prepare()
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
