"""Whole steps: one plain loop, around our BertModel and FusedAdamW or around the stock ones."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from minbert_fast.bench.case import Case, Contender, Setup, Work
from minbert_fast.bench.lengths import CFIMDB, SST, Workload
from minbert_fast.encoder.model import BertModel
from minbert_fast.encoder.switch import accelerate, is_packed
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.process import keep_freed_memory

# Each workload, and the batches in one turn.
_GROUPED = Workload("SST", 32, grouped=True)
_TRAINING = {SST: 2, Workload("SST", 8): 4, _GROUPED: 3, CFIMDB: 1}
_INFERENCE = {SST: 2, _GROUPED: 3, CFIMDB: 1}
_MULTILINGUAL_MINILM = {"vocab_size": 250_037, "hidden_size": 384, "intermediate_size": 1536}
CLASSES, _LR, _MAX_NORM = 5, 1e-5, 1.0


class Loop:
    """Classifies each batch, and learns from it if the model is training."""

    def __init__(self, setup: Setup, lengths: np.ndarray, bert: Any) -> None:
        self._setup, self.bert, config = setup, bert.to(setup.device), bert.config
        is_bare = bert.base_model is bert  # Or else it is a stock classifier.
        self._head = nn.Linear(config.hidden_size, CLASSES) if is_bare else nn.Identity()
        self._head.to(setup.device)
        self._params = [*bert.parameters(), *self._head.parameters()]
        self._is_ours = is_packed(bert.base_model)
        self._optimizer = (
            FusedAdamW(self._params, _LR, max_grad_norm=_MAX_NORM)
            if self._is_ours
            else torch.optim.AdamW(self._params, _LR, fused=True)
        )
        torch.manual_seed(0)
        self._batches = []
        for batch in torch.from_numpy(lengths):
            mask = torch.arange(int(batch.max())) < batch[:, None]
            ids = torch.randint(1, config.vocab_size, mask.shape) * mask
            labels = torch.randint(CLASSES, batch.shape)
            # Each model gets its mask where it reads it. A stock classifier's head may pool by it.
            mask = mask if self._is_ours and is_bare else mask.to(setup.device)
            self._batches.append((ids.to(setup.device), mask, labels.to(setup.device)))

    def __call__(self) -> None:
        for batch in self._batches:
            loss = self._loss(*batch)
            if not self.bert.training:
                continue
            loss.backward()
            if not self._is_ours:
                nn.utils.clip_grad_norm_(self._params, _MAX_NORM, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def activation_bytes(self) -> int:
        """What the longest batch's forward pass keeps for its backward pass, besides parameters.
        Call it after the timing."""
        if self._is_ours:
            self.bert.base_model.graph_replay = False  # A graph keeps them where no hook sees them.
        kept: dict[int, Any] = {}

        def keep(tensor: Tensor) -> None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
            self._loss(*max(self._batches, key=lambda batch: batch[0].numel()))
        weights = {param.untyped_storage().data_ptr() for param in self._params}
        return sum(each.nbytes() for address, each in kept.items() if address not in weights)

    def _loss(self, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.bert.training), self._setup.autocast():
            pooled_or_logits = self.bert(ids, mask)[-1]
            return F.cross_entropy(self._head(pooled_or_logits), labels)


def cases(setup: Setup) -> Iterator[Case]:
    for subject, workloads in (("training", _TRAINING), ("inference", _INFERENCE)):
        for workload, count in workloads.items():
            case = _case(setup, subject, workload, count, subject == "training")
            yield case
            if setup.device.type == "cuda":
                eager = partial(case.ours, graph_replay=False)  # type: ignore[call-arg]
                yield replace(case, subject=f"{subject} without graph replay", ours=eager)
    if setup.own_unit(is_int8=True):
        for workload, count in _TRAINING.items():
            yield _case(setup, "training in int8", workload, count, True, is_int8=True)
        sizes = {} if setup.size == "tiny" else _MULTILINGUAL_MINILM
        yield _case(setup, "training multilingual MiniLM in int8", SST, 4, True, True, sizes)


def _case(
    setup: Setup,
    subject: str,
    workload: Workload,
    count: int,
    training: bool,
    is_int8: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> Case:
    lengths = workload.batches(count)
    flops = _forward_flops(setup.model_config(**sizes or {}), lengths) * (3 if training else 1)
    ours = partial(drop_in, setup, lengths, training, sizes, is_int8)
    peers = stock_peers(setup, lengths, training, sizes)
    return Case(subject, workload, ours, peers, flops, tokens=int(lengths.sum()), is_int8=is_int8)


def stock_peers(
    setup: Setup, lengths: np.ndarray, training: bool, sizes: Mapping[str, int] | None = None
) -> dict[str, Contender]:
    stock = partial(_stock, setup, lengths, training, sizes)
    peers: dict[str, Contender] = {
        "transformers": stock,
        "transformers, eager attention": partial(stock, attention="eager"),
        "transformers, compiled": partial(stock, compiled=True),
    }
    if setup.device.type == "cpu":
        peers["transformers, malloc tuned"] = partial(stock, keeps_memory=True)
    return peers


def drop_in(
    setup: Setup,
    lengths: np.ndarray,
    training: bool,
    sizes: Mapping[str, int] | None = None,
    is_int8: bool = False,
    graph_replay: bool | None = None,
) -> Work:
    bert = BertModel(setup.model_config(**sizes or {})).train(training)
    bert.graph_replay = graph_replay
    # As the trainer does. torch's AdamW takes no sparse gradient.
    bert.embeddings.word_embeddings.sparse = setup.device.type == "cpu"
    return Loop(setup, lengths, accelerate(bert, precision="int8") if is_int8 else bert)


def _stock(
    setup: Setup,
    lengths: np.ndarray,
    training: bool,
    sizes: Mapping[str, int] | None,
    attention: str = "sdpa",
    **options: bool,
) -> Work:
    config = setup.model_config(**sizes or {}, attn_implementation=attention)
    return stock_loop(
        setup, lengths, lambda: transformers.BertModel(config).train(training), **options
    )


def stock_loop(
    setup: Setup,
    lengths: np.ndarray,
    build: Callable[[], Any],
    compiled: bool = False,
    keeps_memory: bool = False,
) -> Work:
    if compiled:
        setup.require_time_to_compile()
    if keeps_memory or compiled:
        keep_freed_memory()
    model = build()
    if compiled:
        model.compile(dynamic=True, mode="reduce-overhead" if setup.device.type == "cuda" else None)
    return Loop(setup, lengths, model)


def _forward_flops(config: Any, lengths: np.ndarray) -> float:
    width, tokens = config.hidden_size, int(lengths.sum())
    products = 2 * tokens * width * (4 * width + 2 * config.intermediate_size)
    return config.num_hidden_layers * (products + 4 * width * int(np.square(lengths).sum()))
