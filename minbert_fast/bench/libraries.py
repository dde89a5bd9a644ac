"""Other libraries' own loops, with `accelerate` as the only change."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from minbert_fast.bench.case import Case, Setup, Work
from minbert_fast.bench.lengths import SST
from minbert_fast.bench.synthetic import write_model
from minbert_fast.encoder.switch import accelerate

_CLASSES = 5
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# Each model's sizes, and its batches in one call: enough for sorting to remove most padding.
_ENCODERS = {"bert-base": ({}, 10), "MiniLM-L6": (_MINILM, 32)}


def cases(setup: Setup) -> Iterator[Case]:
    # Each turn starts a Trainer's run, which takes as long as several steps do on a GPU.
    steps = 50 if setup.device.type == "cuda" else 3
    contests = [("Trainer", "Trainer", partial(_trainer, setup), SST.batches(steps))]
    for name, (sizes, count) in _ENCODERS.items():
        encode = partial(_encode, setup, {} if setup.size == "tiny" else sizes)
        contests.append((f"encode, {name}", "SentenceTransformer", encode, SST.batches(count)))
    for subject, library, contender, lengths in contests:
        ours, stock = (partial(contender, lengths, is_ours) for is_ours in (True, False))
        peers = {f"stock {library}": stock}
        yield Case(f"accelerate in {subject}", SST, ours, peers, tokens=int(lengths.sum()))


def _trainer(setup: Setup, lengths: np.ndarray, is_ours: bool) -> Work:
    transformers.logging.set_verbosity_error()
    folder = tempfile.TemporaryDirectory()
    texts = write_model(Path(folder.name), setup.model_config(), lengths)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder.name, num_labels=_CLASSES
    )
    arguments = transformers.TrainingArguments(
        folder.name,
        per_device_train_batch_size=SST.batch_size,
        num_train_epochs=1,
        bf16=setup.dtype == torch.bfloat16,
        use_cpu=setup.device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        accelerate(model) if is_ours else model,
        arguments,
        train_dataset=[{**tokenizer(text), "label": len(text) % _CLASSES} for text in texts],
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    # The batches are already shuffled, and chosen for their average share of padding.
    trainer._get_train_sampler = lambda *_: range(len(texts))

    # The argument keeps the folder for as long as the work lives.
    def work(_: object = folder) -> None:
        trainer.train()

    return work


def _encode(setup: Setup, sizes: dict[str, int], lengths: np.ndarray, is_ours: bool) -> Work:
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as folder:
        texts = write_model(Path(folder), setup.model_config(**sizes), lengths)
        model = SentenceTransformer(folder, device=str(setup.device)).to(setup.dtype)
    encoder = accelerate(model) if is_ours else model
    return partial(encoder.encode, texts, batch_size=SST.batch_size, show_progress_bar=False)
