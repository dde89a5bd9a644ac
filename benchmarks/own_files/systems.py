"""Each system trains on a file, and returns a function that predicts a table's labels.

They import their libraries themselves, as that is part of their time.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.own_files.jobs import Job

Predict = Callable[[pd.DataFrame], Any]
# By default it trains on every pair of examples, which is 36,000 steps for 770 of them.
SETFIT_STEPS = 250


def _texts(table: pd.DataFrame) -> list[list[str]]:
    return [table[column].tolist() for column in table.columns.drop("label")]


def ours(job: Job, file: Path, *flags: str) -> Predict:
    run, columns = file.with_name("run"), pd.read_csv(file).columns.drop("label")
    named = [f"--train={file}", f"--model={job.model}", f"--output={run}"]
    named += [f"--text={column}" for column in columns]
    subprocess.run([sys.executable, "-m", "minbert_fast", "train", *named, *flags], check=True)

    def predict(table: pd.DataFrame) -> Any:
        from minbert_fast import Predictor

        return Predictor(run / "model").predict(table[columns])

    return predict


def frozen(job: Job, file: Path) -> Predict:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegressionCV

    encoder, train = SentenceTransformer(job.model), pd.read_csv(file)

    def features(table: pd.DataFrame) -> np.ndarray:
        first, *other = (encoder.encode(x, normalize_embeddings=True) for x in _texts(table))
        if not other:
            return first
        products = first * other[0]
        return np.column_stack([abs(first - other[0]), products, products.sum(1)])

    regression = LogisticRegressionCV(
        Cs=[0.1, 1, 10, 100, 1000],
        cv=min(5, train.label.value_counts().min()),
        scoring=job.metric,
        class_weight="balanced" if job.metric == "f1" else None,
        max_iter=1000,
    ).fit(features(train), train.label)
    return lambda table: regression.predict(features(table))


def trainer(job: Job, file: Path) -> Predict:
    import transformers

    train = pd.read_csv(file)
    places, names = pd.factorize(train.label, sort=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    arguments = transformers.TrainingArguments(str(file.with_name("run")))
    transformers.set_seed(arguments.seed)
    load = transformers.AutoModelForSequenceClassification.from_pretrained

    def rows(table: pd.DataFrame) -> list[Any]:
        return [tokenizer(*texts, truncation=True) for texts in zip(*_texts(table), strict=True)]

    labelled = [{**row, "label": int(x)} for row, x in zip(rows(train), places, strict=True)]
    own = transformers.Trainer(
        load(job.model, num_labels=len(names)),
        arguments,
        train_dataset=labelled,
        processing_class=tokenizer,
    )
    own.train()
    return lambda table: names[own.predict(rows(table)).predictions.argmax(1)]


def setfit(job: Job, file: Path) -> Predict:
    import datasets
    import setfit

    train = pd.read_csv(file)
    model = setfit.SetFitModel.from_pretrained(job.model)
    is_long = len(train) ** 2 / 2 > 16 * SETFIT_STEPS
    arguments = setfit.TrainingArguments(
        str(file.with_name("run")), max_steps=SETFIT_STEPS if is_long else -1, save_strategy="no"
    )
    setfit.Trainer(model, arguments, train_dataset=datasets.Dataset.from_pandas(train)).train()
    return lambda table: np.asarray(model.predict(table.text.tolist()))


SYSTEMS: dict[str, Callable[[Job, Path], Predict]] = {
    "Ours": ours,
    "Ours, head only": lambda job, file: ours(job, file, "--lr=0", "--max-steps=1"),
    "Frozen": frozen,
    "Trainer": trainer,
    "SetFit": setfit,
}


def attempt(job: Job, system: str, data: Path) -> dict[str, Any]:
    train, test = job.split(data)
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(file := Path(folder, "train.csv"), index=False)
        started = time.perf_counter()
        predict = SYSTEMS[system](job, file)
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "predictions": np.asarray(predict(test)).tolist()}
