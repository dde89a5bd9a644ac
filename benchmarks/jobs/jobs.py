"""Each job's model, passes and files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Files = tuple[Path, Path]  # To train on, and dev.


@dataclass(frozen=True)
class Job:
    kind: str
    data: str
    model: str
    epochs: int
    files: Callable[[Path, Path], Files]  # From the data's folder, and one to write to.


def _as_published(train: str, dev: str, data: Path, folder: Path) -> Files:
    return data / "tasks" / train, data / "tasks" / dev


def _goemotions(data: Path, folder: Path) -> Files:
    for name, rows in (("train.csv", 5000), ("dev.csv", 1000)):
        pd.read_csv(data / "tasks/goemotions" / name)[:rows].to_csv(folder / name, index=False)
    return folder / "train.csv", folder / "dev.csv"


def _xquad(data: Path, folder: Path) -> Files:
    articles = json.loads((data / "tasks/xquad/train.json").read_bytes())["data"]
    (folder / "train.json").write_text(json.dumps({"data": articles[::2]}))
    return folder / "train.json", data / "tasks/xquad/dev.json"


def _sst_sentences(data: Path, folder: Path) -> Files:
    for name, rows in (("train", 2000), ("dev", 300)):
        sentences = pd.read_csv(data / f"cs224n/ids-sst-{name}.csv", sep="\t").sentence
        (folder / f"{name}.txt").write_text("\n".join(sentences.sample(rows, random_state=0)))
    return folder / "train.txt", folder / "dev.txt"


JOBS = (
    Job("multi-label", "GoEmotions, 5,000 rows", MINILM, 2, _goemotions),
    Job(
        "tagging",
        "WNUT 2017",
        MINILM,
        3,
        partial(_as_published, "wnut17/train.conll", "wnut17/dev.conll"),
    ),
    Job(
        "reranking",
        "TrecQA",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        1,
        partial(_as_published, "trecqa/train.csv", "trecqa/dev.csv"),
    ),
    Job(
        "masked-words",
        "SST, 2,000 sentences",
        "distilbert/distilbert-base-uncased",
        1,
        _sst_sentences,
    ),
    Job(
        "question-answering",
        "Half of XQuAD's training articles",
        "distilbert/distilbert-base-cased-distilled-squad",
        1,
        _xquad,
    ),
    Job(
        "retrieval",
        "SciFact",
        MINILM,
        1,
        partial(_as_published, "scifact/qrels/train.tsv", "scifact/qrels/dev.tsv"),
    ),
)
