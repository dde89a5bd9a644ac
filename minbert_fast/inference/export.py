"""Saves one task as a model of transformers or sentence-transformers. Needs only the first."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.families import FAMILIES
from minbert_fast.families.family import Family
from minbert_fast.inference.output import staged
from minbert_fast.kinds.one_label.losses import Loss
from minbert_fast.model import heads
from minbert_fast.model.multitask import is_built_in
from minbert_fast.model.saving import Saved, save_stock
from minbert_fast.storing import share_weights

# A stock classifier puts a layer and tanh between [CLS] and its output. With inputs scaled down by
# this, tanh changes them by no more than fp32 rounds, and the weights still fit in fp16.
_SHRINK = 2.0**-12
_IDENTITY = "torch.nn.modules.linear.Identity"
_GELU, _TANH = (f"torch.nn.modules.activation.{name}" for name in ("GELU", "Tanh"))
_EXAMPLE = {False: '"A fine film."', True: '("How do I swim?", "How can I learn to swim?")'}
_POOLING_KEYS = {
    "cls": "cls_token",
    "pooler": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
}

Dense = tuple[Tensor, Tensor, str]  # Weight, bias and activation.


def export_task(saved: Saved, task: str, folder: Path) -> str:
    """Returns a program that gets our predictions from the folder."""
    spec, head = saved.model.specs[task], saved.model.heads[task]
    loss = spec.build_loss()
    if not all(map(is_built_in, (type(head), loss.predict, loss.class_logits))):
        raise InputError(f"{task} has no stock form: code of your own makes its predictions")
    if head.separate and head.has_layers:
        raise InputError(
            f"the {spec.head} head of {task} has no stock form: it is a layer over two texts' "
            "vectors. A cross-encoder, cosine, relu-cosine or dot-product head has one"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; export to a new one")
    if head.separate:
        write = _write_bi_encoder
    else:
        is_plain = spec.pooling in ("cls", "pooler") and not spec.hidden
        write = (
            _write_classifier if is_plain and _family(saved).has_tanh_classifier else _write_stack
        )
    with staged(folder.resolve()) as partial:
        program = write(saved, task, partial, json.dumps(str(folder), ensure_ascii=False))
        _write_tokenizer(saved, partial)
        share_weights(partial)
    return program


def _write_classifier(saved: Saved, task: str, folder: Path, name: str) -> str:
    bert, spec = saved.model.bert, saved.model.specs[task]
    loss = spec.build_loss()
    weight, bias = _output_layer(saved.model.heads[task], loss)
    if spec.pooling == "pooler":
        pooler = bert.pooler.dense.state_dict()
    else:
        width = weight.shape[1]
        pooler = {"weight": _SHRINK * torch.eye(width), "bias": torch.zeros(width)}
        weight = weight / _SHRINK
    config = copy.deepcopy(bert.config)
    labels = ["score"] if loss.reads_a_score else loss.labels.names
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    # Or `pipeline` and `CrossEncoder` would each put a sigmoid on a single output.
    config.problem_type = "regression" if loss.reads_a_score else "single_label_classification"
    config.sentence_transformers = {"activation_fn": _IDENTITY}
    with torch.random.fork_rng([]):
        stock = transformers.AutoModelForSequenceClassification.from_config(config)
    for part in _family(saved).parts:
        getattr(stock.base_model, part).load_state_dict(getattr(bert, part).state_dict())
    hidden, last = _family(saved).classifier_layers(stock)
    hidden.load_state_dict(pooler)
    last.load_state_dict({"weight": weight, "bias": bias})
    save_stock(stock, folder)
    if spec.task.is_pair:
        return _cross_encoder_program(name, loss)
    label = 'result["label"]' if loss.labels.values.dtype == object else 'int(result["label"])'
    reading = _rounded('result["score"]', loss) if loss.reads_a_score else label
    return (
        "from transformers import pipeline\n\n"
        f'classify = pipeline("text-classification", {name}, truncation=True)\n'
        f"(result,) = classify([{_EXAMPLE[False]}])\n"
        f"prediction = {reading}"
    )


def _write_stack(saved: Saved, task: str, folder: Path, name: str) -> str:
    """Pooling and dense layers, which transformers' classifier cannot hold."""
    head, loss = saved.model.heads[task], saved.model.specs[task].build_loss()
    layers: Any = head.hidden
    dense = [(layer.weight, layer.bias, _GELU) for layer in layers]
    dense.append((*_output_layer(head, loss), _IDENTITY))
    if saved.model.specs[task].task.is_pair:
        settings = {"model_type": "CrossEncoder", "activation_fn": _IDENTITY}
        _write_modules(saved, task, folder, dense, settings)
        return _cross_encoder_program(name, loss)
    _write_modules(saved, task, folder, dense, {})
    reading = _reading("float(outputs[0])", "int(outputs.argmax())", loss)
    return (
        f"{_loading('SentenceTransformer', name)}"
        f"outputs = model.encode({_EXAMPLE[False]})\n"
        f"prediction = {reading}"
    )


def _write_bi_encoder(saved: Saved, task: str, folder: Path, name: str) -> str:
    head, loss = saved.model.heads[task], saved.model.specs[task].build_loss()
    is_cosine = isinstance(head, heads.Cosine)
    _write_modules(
        saved, task, folder, [], {"similarity_fn_name": "cosine" if is_cosine else "dot"}
    )
    if is_cosine:
        is_relu = isinstance(head, heads.ReluCosine)
        fraction = "max(similarity, 0)" if is_relu else "(similarity + 1) / 2"
        score, is_positive = f"{loss.labels.top} * {fraction}", f"{fraction} > 0.5"
    else:
        score, is_positive = "similarity", "similarity > 0"
    if (loss.labels.low, loss.labels.unit) != (0, 1):
        score = f"{loss.labels.low} + {loss.labels.unit} * {score}"
    return (
        f"{_loading('SentenceTransformer', name)}"
        f"first, second = model.encode([{_EXAMPLE[True][1:-1]}])\n"
        "similarity = float(model.similarity(first, second))\n"
        f"prediction = {_reading(score, f'int({is_positive})', loss)}"
    )


def _output_layer(head: Any, loss: Loss) -> tuple[Tensor, Tensor]:
    """With a logit for each class, or the score on the labels' own scale."""
    weight, bias = head.output.weight.detach(), head.output.bias.detach()
    if not loss.labels.are_classes:
        return weight * loss.labels.unit, bias * loss.labels.unit + loss.labels.low
    return loss.class_logits(weight.T).T, loss.class_logits(bias)


def _write_modules(
    saved: Saved, task: str, folder: Path, dense: list[Dense], settings: dict[str, str]
) -> None:
    """sentence-transformers' layout, under the names that its old and new versions both read."""
    bert, pooling = saved.model.bert, saved.model.specs[task].pooling
    save_stock(bert, folder)
    if pooling == "pooler":
        dense = [(bert.pooler.dense.weight, bert.pooler.dense.bias, _TANH), *dense]
    modes = {f"pooling_mode_{key}": key == _POOLING_KEYS[pooling] for key in _POOLING_KEYS.values()}
    pooled = {"word_embedding_dimension": bert.config.hidden_size, **modes}
    _write_json(folder / "1_Pooling" / "config.json", pooled)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    for index, (weight, bias, activation) in enumerate(dense, 2):
        modules.append((path := f"{index}_Dense", "Dense"))
        layer: dict[str, Any] = {"in_features": weight.shape[1], "out_features": len(weight)}
        if settings.get("model_type") == "CrossEncoder" and index == len(dense) + 1:
            layer["module_output_name"] = "scores"
        _write_json(folder / path / "config.json", layer | {"activation_function": activation})
        tensors = {"linear.weight": weight.detach().contiguous(), "linear.bias": bias.detach()}
        save_file(tensors, folder / path / "model.safetensors")
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    _write_json(folder / "modules.json", listing)
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": saved.max_length})
    _write_json(folder / "config_sentence_transformers.json", settings)


def _write_tokenizer(saved: Saved, folder: Path) -> None:
    tokenizer = copy.deepcopy(saved.tokenizer)
    tokenizer.model_max_length = saved.max_length
    types = ["token_type_ids"] if _family(saved).token_types(saved.model.bert.config) > 1 else []
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", *types, "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    tokenizer.save_pretrained(folder)


def _family(saved: Saved) -> Family:
    return FAMILIES[saved.model.bert.config.model_type]


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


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
    classes = loss.labels.values.tolist()
    return place if classes == list(range(len(classes))) else f"{classes!r}[{place}]"
