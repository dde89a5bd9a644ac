"""The trainer's own steps, on each engine, against a bare loop of ours or a stock one."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from minbert_fast.bench import steps
from minbert_fast.bench.case import Case, Contender, Setup, Work
from minbert_fast.bench.lengths import SST
from minbert_fast.bench.synthetic import write_model
from minbert_fast.process import tune_memory

# What it needs beyond the drop-in.
MODULES = ("filelock", "hjson", "pydantic", "tensorboard")
SUBJECT = "the training command"


def cases(setup: Setup) -> Iterator[Case]:
    lengths = SST.batches(2)
    peers: dict[str, Contender] = {"our plain loop": partial(steps.drop_in, setup, lengths, True)}
    ways: dict[str, dict[str, bool]] = {
        "train from Python": {},
        SUBJECT: {"is_a_command": True},
        f"{SUBJECT} under ZeRO": {"is_a_command": True, "uses_zero": True},
    }
    if setup.device.type == "cuda":
        peers |= steps.stock_peers(setup, lengths, training=True)
        ways[f"{SUBJECT} without graph replay"] = {"is_a_command": True, "replays": False}
    for subject, options in ways.items():
        if find_spec("deepspeed") or "uses_zero" not in options:
            ours = partial(_trainer, setup, lengths, **options)
            yield Case(subject, SST, ours, peers, tokens=int(lengths.sum()))
            if setup.own_unit(is_int8=True) and options:
                in_int8, stock = (
                    partial(ours, is_int8=True),
                    steps.stock_peers(setup, lengths, True),
                )
                yield Case(f"{subject} in int8", SST, in_int8, stock, tokens=int(lengths.sum()))


def _trainer(
    setup: Setup,
    lengths: np.ndarray,
    is_a_command: bool = False,
    uses_zero: bool = False,
    is_int8: bool = False,
    replays: bool = True,
) -> Work:
    from minbert_fast.training.loop import Trainer
    from minbert_fast.training.request import Request

    resources = ExitStack()
    folder = resources.enter_context(tempfile.TemporaryDirectory())
    _write_model_and_data(Path(folder), setup, lengths)
    assignments = ['minbert.tasks={"quora": null, "sts": null}']
    if uses_zero:
        assignments.append("zero_optimization.stage=1")
    if not replays:
        assignments.append("minbert.graph_replay=false")
    floating = "bf16" if setup.dtype == torch.bfloat16 else "fp32"
    request = Request(
        precision="int8" if is_int8 else floating,
        data=folder,
        model=folder,
        output=Path(folder, "run"),
        assignments=assignments,
    )
    trainer = Trainer(resources.enter_context(request.prepared()))
    if is_a_command and setup.device.type == "cpu":
        tune_memory()
    (plan,) = trainer.job.plans
    engine, (step, source, _) = trainer.start_engine(plan), next(plan.batches())

    # The argument keeps the folder for as long as the work lives.
    def work(_: object = resources) -> None:
        for rows in np.arange(lengths.size).reshape(lengths.shape):
            trainer.step(engine, plan, step, source, rows)

    return work


def _write_model_and_data(folder: Path, setup: Setup, lengths: np.ndarray) -> None:
    texts = write_model(folder, setup.model_config(), lengths)
    rows = [f"{text}\t{index % 5}" for index, text in enumerate(texts)]
    for split in ("train", "dev"):
        (folder / f"ids-sst-{split}.csv").write_text("\n".join(["sentence\tsentiment", *rows]))
