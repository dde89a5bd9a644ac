"""Small files that a tiny model can learn, trained on through `train`."""

import gc

import numpy as np
import pandas as pd

import minbert_fast
from minbert_fast.report.run_files import read_history

WORDS = ("film", "man", "dog", "is", "the", "a")


def table(sizes, seed=0, noise=0.0):
    """`sizes` has the rows of each label. A label is one of WORDS, which its texts repeat."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    meant = np.where(rng.random(len(labels)) < noise, rng.choice(list(sizes), len(labels)), labels)
    texts = [" ".join([*[word] * 6, *rng.choice(WORDS, 4)]) for word in meant]
    return pd.DataFrame({"text": texts, "label": labels})


def trainer(model, folder):
    """Its `settings` are those under `minbert`."""
    gc.freeze()

    def train(data, settings=None, **options):
        own = {f"minbert.{key}": value for key, value in (settings or {}).items()}
        usual = {
            "model": model,
            "precision": "fp32",
            "output": folder / f"run-{len([*folder.iterdir()])}",
        }
        return minbert_fast.train(
            data, **usual | options, settings={"tensorboard.enabled": False} | own
        )

    return train


def notes(run):
    return "\n".join(read_history(run.folder)["notes"])
