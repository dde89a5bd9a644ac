"""Model folders as a run writes them, with random heads."""

import torch
import transformers

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.saving import save_model
from tests.models import randomised, sample_rows

SPECS = {
    "sst": PooledHead(BUILT_IN["sst"], "linear", "cls", "cross-entropy"),
    "quora": PooledHead(BUILT_IN["quora"], "cross-encoder", "cls", "binary-cross-entropy"),
    "sts": PooledHead(BUILT_IN["sts"], "cosine", "max", "squared-error"),
}
FILES = {"sst": "ids-sst-dev.csv", "quora": "quora-dev.csv", "sts": "sts-dev.csv"}


def save_untrained(folder, source, specs=SPECS, max_length=40):
    torch.manual_seed(0)
    model = MultitaskModel(transformers.AutoModel.from_pretrained(source), specs)
    # Large weights, so that the texts get different predictions.
    for _ in range(8):
        randomised(model)
    save_model(folder, model, transformers.AutoTokenizer.from_pretrained(source), max_length)
    return folder


def dev_examples(task):
    rows = sample_rows(FILES[task])
    return [row[0] if task == "sst" else tuple(row[:2]) for row in rows], [row[-1] for row in rows]
