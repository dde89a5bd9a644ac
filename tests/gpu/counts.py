"""Launches and waits in a step of bert-base, on a pretend card: `python -m tests.gpu.counts`."""

import csv
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from minbert_fast.bench import steps
from minbert_fast.bench.case import Setup
from minbert_fast.bench.lengths import SST
from minbert_fast.bench.synthetic import write_model
from minbert_fast.ops import backend
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.loop import Trainer
from tests.gpu.pretend import CARD, H100, T4, Card, deepspeed_on
from tests.training.jobs import Run

ZERO_1 = {"zero_optimization.stage": 1}
EAGER = {"minbert.graph_replay": False}


class Count(NamedTuple):
    launches: int
    waits: int


class _Enough(Exception):
    pass


def write_bert_base(folder):
    write_model(folder, transformers.BertConfig(), np.array([2]))
    return folder


def of_trainer(model, settings, capability=H100, ranks=1):
    """The most that the default recipe takes, from one step's start to the next one's, on any of
    the three tasks. The steps that come first, or that record a graph, are left out."""
    card, counts, step = Card(capability, computes=False), [], Trainer.step

    def counting(trainer, *arguments):
        counts.append(Count(card.launches.total(), card.waits.total()))
        card.reset_counts()
        if len(counts) == 7:
            raise _Enough
        return step(trainer, *arguments)

    # Each task's second step has the batch of its first.
    tasks = {task: {"max_train_examples": 4} for task in ("sst", "quora", "sts")}
    settings = settings | {"minbert.max_steps": 9, "minbert.sampling": "round-robin"}
    settings |= {"minbert.tasks": tasks, "train_batch_size": 4, "minbert.eval_every": 0}
    with ExitStack() as stack, suppress(_Enough):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.object(Trainer, "step", counting))
        if ranks > 1:
            stack.enter_context(_as_one_of(ranks))
        stack.enter_context(deepspeed_on(card))
        Run(model, folder / "run", settings, config=None).train()
    return Count(*map(max, zip(*counts[4:], strict=True)))


def _as_one_of(count):
    """The first of several ranks, whose collectives are launched and do nothing."""
    stack = ExitStack()
    stack.enter_context(patch.dict(os.environ, WORLD_SIZE=str(count), LOCAL_RANK="0"))
    for name in ("all_gather_object", "broadcast_object_list"):
        stack.enter_context(patch.object(dist, name))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    stack.callback(internals.import_deepspeed("cpu").comm.destroy_process_group)
    return stack


def of_bare_loop(is_ours, capability=H100, triton_problem="", graph_replay=None):
    """Under autocast, on a batch of SST's lengths."""
    setup, lengths = Setup("quick", CARD, torch.bfloat16), SST.batches(1)
    dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
    config = setup.model_config()
    bert = (steps.BertModel if is_ours else transformers.BertModel)(config).train()
    bert.graph_replay = graph_replay
    with (
        Card(capability, computes=False).installed() as card,
        patch.object(backend, "_triton_problem", lambda device: triton_problem),
        patch.object(Setup, "autocast", lambda _: torch.autocast("cuda", dtype)),
    ):
        loop = steps.Loop(setup, lengths, bert)
        loop()
        card.reset_counts()
        loop()
    return Count(card.launches.total(), card.waits.total())


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        model = write_bert_base(Path(folder))
        rows = {
            "Stock transformers, in a bare loop": of_bare_loop(False),
            "Our `BertModel` and `FusedAdamW`, in that loop": of_bare_loop(True),
            "The same without graph replay": of_bare_loop(True, graph_replay=False),
            "The same on a T4": of_bare_loop(True, T4),
            "The same on a T4 without Triton": of_bare_loop(True, T4, "no compiler"),
            "The trainer, on the plain engine": of_trainer(model, {}),
            "The trainer, without graph replay": of_trainer(model, EAGER),
            "The trainer, on a T4": of_trainer(model, {}, T4),
            "The trainer, under ZeRO stage 1": of_trainer(model, ZERO_1),
            "The same, as one of four ranks": of_trainer(model, ZERO_1, ranks=4),
            "The same, without graph replay": of_trainer(model, ZERO_1 | EAGER, ranks=4),
        }
    table = [("Step", "Launches", "Waits"), *((name, *count) for name, count in rows.items())]
    csv.writer(sys.stdout, lineterminator="\n").writerows(table)


if __name__ == "__main__":
    main()
