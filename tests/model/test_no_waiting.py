"""A forward and backward pass never waits for its device.

The meta device stands in for a GPU. It holds no values, so any read of one by the host fails.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minbert_fast import BertModel
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.masking import Masker
from minbert_fast.data.tokens import Sequences
from minbert_fast.kinds.head import Encoded
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.model.multitask import MultitaskModel, WordPredictor
from minbert_fast.model.pooling import POOLINGS
from minbert_fast.ops import backend
from minbert_fast.training.objectives import MaskedWords, Pairs, WithRanking
from tests.models import tiny_config

ROWS, LABELS = np.arange(3), np.array([1, 0, 1])
TEXTS = Sequences(np.arange(5, 25), np.zeros(20, np.int8), np.array([4, 9, 7]))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.blocking_copies = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.ops.add(op.name())
        if op is torch.ops.aten._to_copy.default and out.device != args[0].device:
            self.blocking_copies += not kwargs.get("non_blocking")
        return out


@pytest.fixture(autouse=True)
def kernels_on_meta(monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda *_: backend.Choice(backend.TRITON, ""))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses meta.


def assert_never_waits(loss):
    with Watch() as watch:
        loss().backward()
    assert "minbert::attention_backward" in watch.ops
    assert watch.blocking_copies == 0


def test_the_drop_in_with_its_mask_on_the_host():
    model, ids = BertModel(tiny_config()).to("meta").train(), torch.ones(2, 3).long().to("meta")
    assert_never_waits(lambda: model(ids, torch.tensor([[1, 1, 1], [1, 0, 0]])).pooler_output.sum())


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_task_with_its_ranking_loss(pooling):
    spec = PooledHead(BUILT_IN["quora"], "cosine", pooling, "squared-error")
    model = MultitaskModel(BertModel(tiny_config()), {"quora": spec}).to("meta").train()
    pairs = Pairs([TEXTS] * 2, np.arange(6).reshape(3, 2), LABELS == 1, pooling, 20.0)
    task = WithRanking(spec, Encoded([TEXTS] * 2, LABELS), pairs, 0.5)
    assert_never_waits(lambda: task.loss(model, ROWS, ROWS, 0))


def test_masked_words():
    model = MultitaskModel(BertModel(tiny_config()), {})
    model.mlm = WordPredictor(torch.nn.Identity(), torch.zeros(100))
    task = MaskedWords(TEXTS, Masker(0.5, mask_id=4, vocabulary=100), seed=0)
    model.to("meta").train()
    assert_never_waits(lambda: task.loss(model, ROWS, ROWS, 0))
