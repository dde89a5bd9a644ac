"""The stock forms of a head on pooled vectors, and programs that read them as we would."""

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from minbert_fast.errors import InputError
from minbert_fast.kinds.head import Exporter
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.kinds.one_label.losses import Loss
from minbert_fast.model import heads
from minbert_fast.model.multitask import is_built_in
from minbert_fast.model.saving import Saved, save_stock
from minbert_fast.model.sentence import Dense
from minbert_fast.model.stock import IDENTITY, write_sentence_model

# A stock classifier puts a layer and tanh between [CLS] and its output. For a head that has none,
# the layer scales by this: tanh then changes no more than fp32 rounds, and the weights fit in fp16.
_SHRINK = 2.0**-12
_ACTIVATIONS = {"gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}
_EXAMPLE = {False: '"A fine film."', True: '("How do I swim?", "How can I learn to swim?")'}
# By the type of the classes, as NumPy's letter for it.
_READ_LABEL = {
    "O": 'result["label"]',
    "i": 'int(result["label"])',
    "f": 'float(result["label"])',
    "b": 'result["label"] == "true"',
}


def exporter(saved: Saved, spec: PooledHead) -> Exporter:
    task, loss = spec.task.name, spec.build_loss()
    head = saved.model.heads[task]
    if not all(map(is_built_in, (type(head), loss.predict, loss.class_logits))):
        raise InputError(f"{task} has no stock form: code of your own makes its predictions")
    if not spec.compares_vectors and head.separate:
        raise InputError(
            f"the {spec.head} head of {task} has no stock form: it is a layer over two texts' "
            "vectors. A cross-encoder, a dot-product and the cosine heads have one"
        )
    if spec.separate:
        return partial(_write_bi_encoder, saved, spec)
    family, config = saved.model.family, copy.deepcopy(saved.model.bert.config)
    family.set_classifier(config, spec.pooling)
    stock = family.classifier(config)
    is_bare = stock == ("cls", "tanh") and spec.pooling in ("cls", "pooler") and not spec.hidden
    has_one_layer = tuple(spec.hidden) == (config.hidden_size,)
    if is_bare or (has_one_layer and stock == (spec.pooling, spec.activation)):
        return partial(_write_classifier, saved, spec, config)
    if spec.hidden and spec.activation not in _ACTIVATIONS:
        raise InputError(
            f"{task} has no stock form: only ModernBERT's classifier has {spec.activation}, after "
            "one hidden layer and the pooling cls or mean"
        )
    return partial(_write_stack, saved, spec)


def _write_classifier(saved: Saved, spec: PooledHead, config: Any, folder: Path, name: str) -> str:
    bert, loss = saved.model.bert, spec.build_loss()
    head: Any = saved.model.heads[spec.task.name]
    weight, bias = _output_layer(head, spec)
    if spec.hidden:
        pooler = head.hidden[0].state_dict()
    elif spec.pooling == "pooler":
        pooler = bert.pooler.dense.state_dict()
    else:
        width = weight.shape[1]
        pooler = {"weight": _SHRINK * torch.eye(width), "bias": torch.zeros(width)}
        weight = weight / _SHRINK
    labels = ["score"] if loss.reads_a_score else loss.labels.names
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    # Or `pipeline` and `CrossEncoder` would each put a sigmoid on a single output.
    config.problem_type = "regression" if loss.reads_a_score else "single_label_classification"
    config.sentence_transformers = {"activation_fn": IDENTITY}
    if spec.threshold is not None:
        config.threshold_in_bias = spec.threshold
    with torch.random.fork_rng([]):
        stock = transformers.AutoModelForSequenceClassification.from_config(config)
    for part, module in stock.base_model.named_children():
        if part in saved.model.family.parts:
            module.load_state_dict(getattr(bert, part).state_dict())
    hidden, last = saved.model.family.classifier_layers(stock)
    hidden.load_state_dict(pooler)
    last.load_state_dict({"weight": weight, "bias": bias})
    save_stock(stock, folder)
    if spec.task.is_pair:
        return _cross_encoder_program(name, loss)
    label = _READ_LABEL[loss.labels.values.dtype.kind]
    reading = _rounded('result["score"]', loss) if loss.reads_a_score else label
    return (
        "from transformers import pipeline\n\n"
        f'classify = pipeline("text-classification", {name}, truncation=True)\n'
        f"(result,) = classify([{_EXAMPLE[False]}])\n"
        f"prediction = {reading}"
    )


def _write_stack(saved: Saved, spec: PooledHead, folder: Path, name: str) -> str:
    """Pooling and dense layers, which transformers' classifier cannot hold."""
    head, loss = saved.model.heads[spec.task.name], spec.build_loss()
    layers: Any = head.hidden
    dense = [Dense(x.weight, x.bias, _ACTIVATIONS[spec.activation]()) for x in layers]
    dense.append(Dense(*_output_layer(head, spec), nn.Identity()))
    if spec.task.is_pair:
        settings = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
        write_sentence_model(saved, spec.pooling, folder, dense, settings)
        return _cross_encoder_program(name, loss)
    write_sentence_model(saved, spec.pooling, folder, dense, {})
    reading = _reading("float(outputs[0])", "int(outputs.argmax())", loss)
    return (
        f"{_loading('SentenceTransformer', name)}"
        f"outputs = model.encode({_EXAMPLE[False]})\n"
        f"prediction = {reading}"
    )


def _write_bi_encoder(saved: Saved, spec: PooledHead, folder: Path, name: str) -> str:
    head = saved.model.heads[spec.task.name]
    similarity = "dot" if isinstance(head, heads.DotProduct) else "cosine"
    write_sentence_model(saved, spec.pooling, folder, [], {"similarity_fn_name": similarity})
    return (
        f"{_loading('SentenceTransformer', name)}"
        f"first, second = model.encode([{_EXAMPLE[True][1:-1]}])\n"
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


def _loading(kind: str, name: str) -> str:
    return f"from sentence_transformers import {kind}\n\nmodel = {kind}({name})\n"


def _cross_encoder_program(name: str, loss: Loss) -> str:
    reading = _reading("float(outputs)", "int(outputs.argmax())", loss)
    return (
        f"{_loading('CrossEncoder', name)}"
        f"(outputs,) = model.predict([{_EXAMPLE[True]}])\n"
        f"prediction = {reading}"
    )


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
