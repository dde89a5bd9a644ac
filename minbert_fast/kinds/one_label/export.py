"""The stock forms of a head on pooled vectors, and programs that read them as we would."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from minbert_fast.kinds.head import Exporter
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.kinds.one_label.losses import Loss
from minbert_fast.kinds.stock_forms import EXAMPLE, StockForm, loading, made_by_own_code
from minbert_fast.model import heads
from minbert_fast.model.multitask import is_built_in
from minbert_fast.model.saving import Saved
from minbert_fast.model.stock import write_sentence_model

# By the type of the classes, as NumPy's letter for it.
_READ_LABEL = {
    "O": 'result["label"]',
    "i": 'int(result["label"])',
    "f": 'float(result["label"])',
    "b": 'result["label"] == "true"',
}


def exporter(saved: Saved, spec: PooledHead) -> Exporter:
    task, loss = spec.task.name, spec.build_loss()
    if not all(map(is_built_in, (type(saved.model.heads[task]), loss.predict, loss.class_logits))):
        raise made_by_own_code(task)
    if spec.compares_vectors:
        return partial(_write_bi_encoder, saved, spec)
    return partial(_write_layers, StockForm.of(saved, spec), spec)


def _write_layers(form: StockForm, spec: PooledHead, folder: Path, name: str) -> str:
    loss = spec.build_loss()
    # Or `pipeline` would put a sigmoid on a single output.
    settings: dict[str, Any] = {
        "problem_type": "regression" if loss.reads_a_score else "single_label_classification"
    }
    if spec.threshold is not None:
        settings["threshold_in_bias"] = spec.threshold
    names = ["score"] if loss.reads_a_score else loss.labels.names
    form.write(folder, *_output_layer(form.head, spec), names, **settings)
    if spec.task.is_pair or not form.is_classifier:
        score = "float(outputs)" if spec.task.is_pair else "float(outputs[0])"
        return f"{form.program(name)}prediction = {_reading(score, 'int(outputs.argmax())', loss)}"
    label = _READ_LABEL[loss.labels.values.dtype.kind]
    reading = _rounded('result["score"]', loss) if loss.reads_a_score else label
    return (
        "from transformers import pipeline\n\n"
        f'classify = pipeline("text-classification", {name}, truncation=True)\n'
        f"(result,) = classify([{EXAMPLE[False]}])\n"
        f"prediction = {reading}"
    )


def _write_bi_encoder(saved: Saved, spec: PooledHead, folder: Path, name: str) -> str:
    head = saved.model.heads[spec.task.name]
    similarity = "dot" if isinstance(head, heads.DotProduct) else "cosine"
    write_sentence_model(saved, spec.pooling, folder, [], {"similarity_fn_name": similarity})
    return (
        f"{loading('SentenceTransformer', name)}"
        f"first, second = model.encode([{EXAMPLE[True][1:-1]}])\n"
        "similarity = float(model.similarity(first, second))\n"
        f"{_from_similarity(head, spec)}"
    )


def _from_similarity(head: Any, spec: PooledHead) -> str:
    """The lines that set `prediction`."""
    loss, shift = spec.build_loss(), _threshold_shift(spec)
    if isinstance(head, heads.ScaledCosine):
        weight, bias = _output_layer(head, spec)
        lines = list(zip(weight[:, 0].tolist(), bias.tolist(), strict=True))
        reading = _reading("outputs[0]", "outputs.index(max(outputs))", loss)
        return f"outputs = [a * similarity + b for a, b in {lines}]\nprediction = {reading}"
    if isinstance(head, heads.Cosine):
        is_relu = isinstance(head, heads.ReluCosine)
        fraction = "max(similarity, 0)" if is_relu else "(similarity + 1) / 2"
        score = f"{loss.labels.top} * {fraction}"
        is_last = f"{fraction} > {1 / (1 + math.exp(shift))}"
    else:
        score, is_last = "similarity", f"similarity > {-shift or 0}"
    if (loss.labels.low, loss.labels.unit) != (0, 1):
        score = f"{loss.labels.low} + {loss.labels.unit} * {score}"
    return f"prediction = {_reading(score, f'int({is_last})', loss)}"


def _output_layer(head: Any, spec: PooledHead) -> tuple[Tensor, Tensor]:
    """With a logit for each class, or the score on the labels' own scale."""
    weight, bias, loss = head.output.weight.detach(), head.output.bias.detach(), spec.build_loss()
    if not loss.labels.are_classes:
        return weight * loss.labels.unit, bias * loss.labels.unit + loss.labels.low
    biases = loss.class_logits(bias).clone()
    biases[-1] += _threshold_shift(spec)
    return loss.class_logits(weight.T).T, biases


def _threshold_shift(spec: PooledHead) -> float:
    """Added to the second class's logit, it makes the larger logit the threshold's choice."""
    if spec.threshold is None:
        return 0.0
    logit = math.log(spec.threshold / (1 - spec.threshold))
    return -logit if spec.build_loss().labels.positive else logit


def _reading(score: str, place: str, loss: Loss) -> str:
    """An expression for the prediction, from one for the score and one for the best class."""
    return _rounded(score, loss) if loss.reads_a_score else _class_at(place, loss)


def _rounded(score: str, loss: Loss) -> str:
    if not loss.labels.are_classes:
        return score
    return _class_at(f"min(max(round({score}), 0), {loss.labels.top})", loss)


def _class_at(place: str, loss: Loss) -> str:
    classes = repr(loss.labels.values.tolist())
    return place if classes == repr(list(range(loss.labels.classes))) else f"{classes}[{place}]"
