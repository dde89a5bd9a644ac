"""A ratio means something only if both sides do the same work, on realistic batches."""

import csv

import numpy as np
import pytest
import torch
import transformers

from minbert_fast.bench import forms, optimizers, steps
from minbert_fast.bench.case import Setup
from minbert_fast.bench.duel import Duel, Side
from minbert_fast.bench.lengths import SST, Workload
from tests import needs
from tests.models import BERT_BASE, REAL_DATA, needs_real_data

pytestmark = pytest.mark.slow


SETUP = Setup("tiny", torch.device("cpu"), torch.float32)
LENGTHS = [5, 1, 9]


@pytest.mark.parametrize("name", forms.KERNELS)
def test_every_peer_computes_what_our_kernel_does(name):
    kernel = forms.KERNELS[name](SETUP, LENGTHS, 0.0)
    inputs = kernel.draw_inputs(SETUP.device)
    expected = kernel.ours.function(*inputs)
    assert expected.nbytes == kernel.output_bytes
    for form in (form for form in kernel.peers.values() if not form.needs_gpu):
        out = form.function(*map(form.prepare, inputs))
        if out.dim() > expected.dim():
            out = out[torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]]
        torch.testing.assert_close(out, expected)


def test_both_loops_take_the_same_steps(monkeypatch):
    config = SETUP.model_config(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    monkeypatch.setattr(Setup, "model_config", lambda *_, **__: config)
    monkeypatch.setattr(steps, "_LR", 1e-2)
    case, moves = next(steps.cases(SETUP)), []
    for contender in (case.ours, case.peers["transformers"]):
        torch.manual_seed(0)
        weight = (loop := contender()).bert.encoder.layer[0].output.dense.weight
        before = weight.detach().clone()
        loop()
        moves.append(weight.detach() - before)
    assert (moves[0] - moves[1]).norm() < 1e-2 * moves[1].norm()


def test_adamws_ceiling_counts_every_weight():
    (case,) = optimizers.cases(Setup("full", SETUP.device, SETUP.dtype))
    assert case.traffic == 34 * 109_482_240


def test_a_ratio_compares_within_a_round_and_the_slower_bound_is_the_ceiling():
    ceilings = {"arithmetic": [0.5, 0.5], "bandwidth": [1.0, 1.0]}
    duel = Duel("case", "peer", 0, 1, 1, Side([1, 3]), Side([2, 3]), ceilings)
    assert duel.ratios == [2, 1]
    assert (duel.bound, duel.share_of_ceiling(duel.ours)) == ("bandwidth", 0.5)


def test_grouped_batches_have_little_padding():
    batches = Workload("SST", 32, grouped=True).batches(3)
    assert 32 * batches.max(1).sum() < 1.1 * batches.sum()
    assert batches.mean() == pytest.approx(SST.batches(3).mean(), rel=0.03)


@needs_real_data
@pytest.mark.parametrize(
    ("source", "batch_size", "path", "columns"),
    [
        ("SST", 32, "cs224n/ids-sst-train.csv", ["sentence"]),
        ("SST", 8, "cs224n/ids-sst-train.csv", ["sentence"]),
        ("Quora", 32, "cs224n/quora-train.csv", ["sentence1", "sentence2"]),
        ("CFIMDB", 8, "long/ids-cfimdb-train.csv", ["sentence"]),
    ],
)
def test_batches_have_the_real_datas_tokens_and_padding(source, batch_size, path, columns):
    with needs.download(BERT_BASE):
        tokenizer = transformers.AutoTokenizer.from_pretrained(BERT_BASE)
    rng = np.random.default_rng(0)
    with (REAL_DATA / path).open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row[columns[-1]]][:20_000]
    texts = ([row[column] for row in rows] for column in columns)
    lengths = list(map(len, tokenizer(*texts, truncation=True)["input_ids"]))
    real, ours = rng.choice(lengths, (2000, batch_size)), Workload(source, batch_size).batches(2)
    assert ours.mean() == pytest.approx(real.mean(), rel=0.03)
    assert ours.max(1).mean() == pytest.approx(real.max(1).mean(), rel=0.03)
