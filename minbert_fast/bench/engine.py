"""The trainer's steps on the plain engine, with no file and no settings, so that they need only
torch, Triton and transformers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from minbert_fast.bench import steps
from minbert_fast.bench.case import Case, Setup
from minbert_fast.bench.lengths import SST
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.tokens import Sequences
from minbert_fast.kinds.head import Choices, Encoded
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.training.engines.engine import HALF_PRECISIONS, Terms
from minbert_fast.training.engines.engine import Setup as EngineSetup
from minbert_fast.training.engines.plain import PlainSetup
from minbert_fast.training.objectives import Supervised
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.stepping import Source, Stepper

SUBJECT = "the plain engine"
_MAX_NORM, _LAYER_LR_DECAY, _WEIGHT_DECAY = 1.0, 0.9, 0.01
# Adam would hide a wrong clip, were eps small.
_LR, _EPS = 1e-4, 1e-4


def cases(setup: Setup) -> Iterator[Case]:
    """On a CPU the trainer's own cases cover it."""
    if setup.device.type != "cuda":
        return
    lengths = SST.batches(8)
    precision = "bf16" if setup.dtype == torch.bfloat16 else "fp32"
    for subject, replays in ((SUBJECT, None), (f"{SUBJECT} without graph replay", False)):
        ours = partial(
            Steps, setup.model_config(), lengths, setup.device, plain(precision), replays
        )
        peers = steps.stock_peers(setup, lengths, training=True)
        yield Case(subject, SST, ours, peers, tokens=int(lengths.sum()))


def plain(precision: str) -> PlainSetup:
    return PlainSetup(precision, precision in HALF_PRECISIONS, _MAX_NORM, FusedAdamW, None)


class Steps:
    """A call takes a step for each row of `lengths`, on five classes, with layer-wise rates."""

    def __init__(
        self,
        config: Any,
        lengths: np.ndarray,
        device: torch.device,
        setup: EngineSetup,
        graph_replay: bool | None = False,
    ) -> None:
        self.model, self._source = _model_and_data(config, lengths)
        self.model.bert.graph_replay = graph_replay
        self._batches = np.arange(lengths.size).reshape(lengths.shape)
        terms = Terms(
            [name for name, _ in self.model.named_parameters()],
            range(len(lengths)),
            lengths.shape[1],
            _LR,
            layer_lr_decay=_LAYER_LR_DECAY,
            weight_decay=_WEIGHT_DECAY,
            eps=_EPS,
        )
        self._stepper = Stepper(ranks := Ranks(0, 1, device))
        self.engine = setup.start(self.model, terms, ranks)

    def __call__(self) -> None:
        for step, rows in enumerate(self._batches):
            self._stepper(self.engine, step, self._source, rows, _LR)


class StockSteps:
    """The same steps in fp32, with transformers' forward pass and torch's AdamW."""

    def __init__(self, config: Any, lengths: np.ndarray, device: torch.device) -> None:
        model, source = _model_and_data(config, lengths)
        assert isinstance(source.objective, Supervised)
        self.model, depths = model.to(device), model.encoder.depths()
        rows = np.arange(lengths.size).reshape(lengths.shape)
        self._batches = list(map(source.objective.encoded.take, rows))
        groups = [
            {
                "params": [param],
                "lr": _LR * _LAYER_LR_DECAY ** depths.get(param, 0),
                "weight_decay": _WEIGHT_DECAY if param.dim() > 1 else 0.0,
            }
            for param in model.parameters()
        ]
        self._optimizer = torch.optim.AdamW(groups, eps=_EPS)

    def __call__(self) -> None:
        for batch in self._batches:
            self._loss(batch).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _loss(self, batch: Encoded) -> Tensor:
        (texts,), model = batch.inputs, self.model
        assert batch.targets is not None
        is_real = np.arange(texts.lengths.max()) < texts.lengths[:, None]
        ids = np.zeros(is_real.shape, np.int64)
        ids[is_real] = texts.ids
        states = model.bert(model.send(ids), model.send(is_real)).last_hidden_state
        return F.cross_entropy(model.heads["sst"](states[:, 0]), model.send(batch.targets))


def _model_and_data(config: Any, lengths: np.ndarray) -> tuple[MultitaskModel, Source]:
    torch.manual_seed(0)
    rng, spec = np.random.default_rng(0), PooledHead.chosen(BUILT_IN["sst"], Choices())
    bert = transformers.BertModel(config, add_pooling_layer=False)
    model = MultitaskModel(bert, {"sst": spec}, config.hidden_dropout_prob)
    ids = rng.integers(1, config.vocab_size, lengths.sum())
    texts = Sequences(ids, np.zeros_like(ids), lengths.flatten())
    return model, Source(Supervised(spec, Encoded([texts], rng.integers(5, size=lengths.size))))
