"""Each job's training and test rows, with the columns `text`, perhaps `other`, and `label`."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
Split = tuple[pd.DataFrame, pd.DataFrame]


@dataclass(frozen=True)
class Job:
    title: str
    model: str
    split: Callable[[Path], Split]  # From the data's folder.
    metric: str = "accuracy"
    is_few_shot: bool = False

    @property
    def name(self) -> str:
        return f"{self.title}; {'MiniLM' if self.model == MINILM else 'bert-base'}"


def _shuffled(path: Path, columns: dict[str, str], **options: object) -> pd.DataFrame:
    table = pd.read_csv(path, **options).rename(columns=columns)
    return table[list(columns.values())].sample(frac=1, random_state=0)


def _banking(data: Path, a_class: int | None, rows: int | None = None) -> Split:
    table = _shuffled(data / "tasks/banking77/train.csv", {"text": "text", "category": "label"})
    test = table.groupby("label").head(15)
    rest = table.drop(test.index)
    return rest.groupby("label").head(a_class or len(rest))[:rows], test


def _emotion(data: Path, emotion: str, rows: int) -> Split:
    def read(name: str) -> pd.DataFrame:
        table = _shuffled(
            data / f"tasks/goemotions/{name}.csv", {"text": "text", "labels": "label"}
        )
        return table.assign(label=[int(emotion in x.split(",")) for x in table.label])

    return read("train")[:rows], read("dev")[:3000]


def _sst(data: Path, rows: int) -> Split:
    def read(name: str) -> pd.DataFrame:
        columns = {"sentence": "text", "sentiment": "label"}
        table = _shuffled(data / f"cs224n/ids-sst-{name}.csv", columns, sep="\t")
        table = table[table.label != 2]
        return table.assign(label=(table.label > 2).astype(int))

    return read("train").groupby("label").head(rows // 2), read("dev")


def _reviews(data: Path, rows: int) -> Split:
    columns = {"sentence": "text", "sentiment": "label"}
    train, test = (
        _shuffled(data / f"long/ids-cfimdb-{name}.csv", columns, sep="\t")
        for name in ("train", "dev")
    )
    return train[:rows], test


def _paraphrases(data: Path, rows: int) -> Split:
    columns = {"#1 String": "text", "#2 String": "other", "Quality": "label"}
    path = data / "layouts/msr_paraphrase_test.txt"
    table = _shuffled(path, columns, sep="\t", quoting=csv.QUOTE_NONE)
    return table[:rows], table[rows:]


JOBS = [
    Job("Banking77, 5 a class", MINILM, partial(_banking, a_class=5), is_few_shot=True),
    Job("Banking77, 10 a class", MINILM, partial(_banking, a_class=10), is_few_shot=True),
    Job("Banking77, 3,000 rows", MINILM, partial(_banking, a_class=None, rows=3000)),
    Job("GoEmotions, love, 1,500 rows", MINILM, partial(_emotion, emotion="love", rows=1500), "f1"),
    Job("SST-2, 32 a class", MINILM, partial(_sst, rows=64), is_few_shot=True),
    Job("CFIMDB, 200 rows", MINILM, partial(_reviews, rows=200)),
    Job("MRPC, 1,000 pairs", MINILM, partial(_paraphrases, rows=1000)),
    Job("Banking77, 10 a class", BERT, partial(_banking, a_class=10)),
]
