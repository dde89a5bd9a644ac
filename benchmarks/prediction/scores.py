"""What int8 does to trained models' dev scores, as `evaluate --compare` shows it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from minbert_fast.report.scores import short_score

_COMMAND = (sys.executable, "-m", "minbert_fast")
_STEPS = 60
_TO_TRAIN = ("google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2")
_SST = "cs224n/ids-sst-train.csv", "cs224n/ids-sst-dev.csv"
_PUBLISHED = (
    (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SST-2",
        "layouts/glue_sst2_dev.tsv",
        "accuracy",
    ),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "TrecQA", "tasks/trecqa/dev.csv", "map"),
    ("distilbert/distilbert-base-cased-distilled-squad", "XQuAD", "tasks/xquad/dev.json", "f1"),
)


def scores(data: Path, output: Path) -> Iterator[tuple[str, list[dict[str, str]]]]:
    rows = [
        {"Model": f"{name.partition('/')[2]}, after {_STEPS} steps", "Dev": "SST-5"}
        | _compared(_trained(name, data, output), data / _SST[1], "accuracy")
        for name in _TO_TRAIN
    ]
    rows += [
        {"Model": name.partition("/")[2], "Dev": title} | _compared(name, data / file, metric)
        for name, title, file, metric in _PUBLISHED
    ]
    yield "prediction-scores", rows


def _trained(name: str, data: Path, output: Path) -> Path:
    if not (run := output / "trained" / name).exists():
        flags = {"train": data / _SST[0], "dev": data / _SST[1], "model": name, "output": run}
        flags |= {"max-steps": _STEPS, "set": "minbert.eval_every=0"}
        subprocess.run([*_COMMAND, "train", *(f"--{k}={x}" for k, x in flags.items())], check=True)
    return run / "model"


def _compared(model: str | Path, dev: Path, metric: str) -> dict[str, str]:
    flags = "--precision=int8", "--compare"
    found = json.loads(subprocess.check_output([*_COMMAND, "evaluate", model, dev, *flags]))
    exact, rounded = found["fp32"][metric], found[metric]
    return {
        "Examples": f"{found['examples']:,}",
        "Score": metric,
        "fp32": short_score(exact, ".4f"),
        "int8": short_score(rounded, ".4f"),
        "Change": short_score(rounded - exact, "+.4f"),
    }
