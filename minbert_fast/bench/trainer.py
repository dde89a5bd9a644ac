"""The training command's own steps, under DeepSpeed on one rank, against the plain loop."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from minbert_fast.bench import steps
from minbert_fast.bench.case import Case, Setup, Work
from minbert_fast.bench.lengths import SST
from minbert_fast.bench.synthetic import write_model

# What it needs beyond the drop-in.
MODULES = ("deepspeed", "duckdb", "hjson", "pydantic", "tensorboard")
SUBJECT = "the training command"


def cases(setup: Setup) -> Iterator[Case]:
    lengths = SST.batches(2)
    peers = {"our plain loop": partial(steps.drop_in, setup, lengths, True)}
    yield Case(SUBJECT, SST, partial(_command, setup, lengths), peers, tokens=int(lengths.sum()))


def _command(setup: Setup, lengths: np.ndarray) -> Work:
    from minbert_fast.settings.loading import load_config
    from minbert_fast.training.job import prepare
    from minbert_fast.training.loop import Trainer
    from minbert_fast.training.ranks import Ranks

    folder = tempfile.TemporaryDirectory()
    _write_model_and_data(Path(folder.name), setup, lengths)
    flags = {"data": folder.name, "model": folder.name, "tasks": {"quora": None, "sts": None}}
    config, ranks = load_config(None, flags=flags), Ranks.from_environment()
    trainer = Trainer(prepare(config, Path(folder.name, "run"), False, ranks))
    (plan,) = trainer.job.plans
    engine, (step, source, _) = trainer.start_engine(plan), next(plan.batches())

    # The argument keeps the folder for as long as the work lives.
    def work(_: object = folder) -> None:
        for rows in np.arange(lengths.size).reshape(lengths.shape):
            trainer.step(engine, plan, step, source, rows)

    return work


def _write_model_and_data(folder: Path, setup: Setup, lengths: np.ndarray) -> None:
    texts = write_model(folder, setup.model_config(), lengths)
    rows = [f"{text}\t{index % 5}" for index, text in enumerate(texts)]
    for split in ("train", "dev"):
        (folder / f"ids-sst-{split}.csv").write_text("\n".join(["sentence\tsentiment", *rows]))
