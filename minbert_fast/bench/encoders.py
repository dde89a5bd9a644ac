"""Whole training steps of each family's stock classifier, with `accelerate` and without."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import transformers

from minbert_fast.bench.case import Case, Contender, Setup, Work
from minbert_fast.bench.lengths import LONG, SST, Workload
from minbert_fast.bench.steps import CLASSES, Loop, stock_loop
from minbert_fast.encoder.switch import accelerate

_MODERNBERT = {"model_type": "modernbert", "classifier_pooling": "mean"}
# How each published model's config differs from transformers' defaults.
_MODELS: dict[str, dict[str, Any]] = {
    "DistilBERT": {"model_type": "distilbert"},
    "ELECTRA-small": {"model_type": "electra"},
    "CamemBERT": {"model_type": "camembert", "vocab_size": 32005, "type_vocab_size": 1},
    "MPNet": {"model_type": "mpnet"},
    "ModernBERT": _MODERNBERT,
    "BERT with tanh GELU": {"model_type": "bert", "hidden_act": "gelu_pytorch_tanh"},
    "BERT with ReLU": {"model_type": "bert", "hidden_act": "relu"},
}
_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "intermediate_size": 64,
}


def cases(setup: Setup) -> Iterator[Case]:
    if setup.size == "tiny":
        yield _case(setup, "ModernBERT", _MODERNBERT | _TINY, SST, is_int8=False)
        return
    for is_int8 in (False, True) if setup.own_unit(is_int8=True) else (False,):
        for name, changes in _MODELS.items():
            yield _case(setup, name, changes, SST, is_int8)
        yield _case(setup, "ModernBERT", _MODERNBERT, Workload(LONG, 2), is_int8)
        # Stock would need 45 GiB for all 22 layers. These three have the pattern that they repeat.
        shallow = _MODERNBERT | {"num_hidden_layers": 3}
        yield _case(setup, "ModernBERT's first 3 layers", shallow, Workload(LONG, 8), is_int8)


def _case(
    setup: Setup, name: str, changes: dict[str, Any], workload: Workload, is_int8: bool
) -> Case:
    lengths = workload.batches(2 if workload == SST else 1)
    stock = partial(stock_loop, setup, lengths, partial(_classifier, changes))
    peers: dict[str, Contender] = {
        "transformers": stock,
        "transformers, compiled": partial(stock, compiled=True),
    }
    if setup.device.type == "cpu":
        peers["transformers, malloc tuned"] = partial(stock, keeps_memory=True)
    subject = f"family {name}" + (" in int8" if is_int8 else "")
    ours = partial(_ours, setup, lengths, changes, is_int8)
    return Case(subject, workload, ours, peers, tokens=int(lengths.sum()), is_int8=is_int8)


def _classifier(changes: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**changes, num_labels=CLASSES)
    return transformers.AutoModelForSequenceClassification.from_config(config).train()


def _ours(setup: Setup, lengths: np.ndarray, changes: dict[str, Any], is_int8: bool) -> Work:
    model = accelerate(_classifier(changes), precision="int8" if is_int8 else None)
    model.get_input_embeddings().sparse = setup.device.type == "cpu"  # As the trainer does.
    return Loop(setup, lengths, model)
