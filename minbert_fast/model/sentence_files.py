"""Reads and writes sentence-transformers' files, without that library."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from minbert_fast.model.files import model_file, model_json, write_json
from minbert_fast.model.sentence import MODES, Dense, Layout, Normalize, SentenceModules

_MODULES, _ENCODER = "modules.json", "sentence_bert_config.json"
_SETTINGS, _WEIGHTS = "config_sentence_transformers.json", "model.safetensors"
_KEPT_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name")
_VECTOR = "sentence_embedding"
_ACTIVATIONS = (nn.Identity, nn.Tanh, nn.GELU, nn.ReLU, nn.Sigmoid, nn.SiLU)


class UnknownModule(ValueError):
    """The model has a part that this package does not compute."""


def read_modules(
    model: str | Path, tokenizer: Any, encoder_width: int, limit: int
) -> SentenceModules | None:
    """None for a model that has none after its encoder. `limit` is the encoder's, in tokens."""
    _, *modules = model_json(model, _MODULES) or [None]
    if not modules:
        return None
    settings = model_json(model, _SETTINGS) or {}
    if (sort := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise UnknownModule(f"it is a {sort}")
    if settings.get("truncate_dim"):
        raise UnknownModule("it has a truncate_dim")
    pooling, *layers = modules
    if _sort_of(pooling) != "Pooling":
        raise UnknownModule(f"it has a {pooling['type']}")
    own, pooled = model_json(model, _ENCODER) or {}, _config(model, pooling)
    prompts = filter(None, (settings.get("prompts") or {}).values())
    layout = Layout(
        modes=_modes(pooled),
        max_length=min(limit, own.get("max_seq_length") or tokenizer.model_max_length),
        pools_prompt=pooled.get("include_prompt", True),
        lower_case=bool(own.get("do_lower_case")),
        settings={key: settings[key] for key in _KEPT_SETTINGS if settings.get(key)},
        # With the marker before a prompt, and without the one after it.
        prompt_tokens={prompt: len(tokenizer(prompt).input_ids) - 1 for prompt in prompts},
    )
    return SentenceModules(layout, [_layer(model, each) for each in layers], encoder_width)


def write_modules(
    folder: Path, layout: Layout, layers: Iterable[nn.Module], encoder_width: int
) -> None:
    """Under the names that the library's old and new versions both read."""
    pooled: dict[str, Any] = {"word_embedding_dimension": encoder_width}
    if list(layout.modes) == [mode for mode in MODES if mode in layout.modes]:
        pooled |= {key: mode in layout.modes for mode, key in MODES.items()}
    else:
        pooled["pooling_mode"] = layout.modes
    if not layout.pools_prompt:
        pooled["include_prompt"] = False
    write_json(folder / "1_Pooling" / "config.json", pooled)
    modules, layers = [("", "Transformer"), ("1_Pooling", "Pooling")], list(layers)
    for index, layer in enumerate(layers, 2):
        sort = type(layer).__name__
        modules.append((path := f"{index}_{sort}", sort))
        if isinstance(layer, Dense):
            gives_scores = layout.settings.get("model_type") == "CrossEncoder"
            _write_dense(folder / path, layer, gives_scores and layer is layers[-1])
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{sort}"}
        for i, (path, sort) in enumerate(modules)
    ]
    write_json(folder / _MODULES, listing)
    own = {"max_seq_length": layout.max_length, "do_lower_case": layout.lower_case}
    write_json(folder / _ENCODER, own)
    write_json(folder / _SETTINGS, layout.settings)


def full_name(module_class: type) -> str:
    return f"{module_class.__module__}.{module_class.__name__}"


def _sort_of(module: dict[str, str]) -> str | None:
    """Its class has moved between the library's versions. None for another package's."""
    package, *_, name = module["type"].split(".")
    return name if package == "sentence_transformers" else None


def _config(model: str | Path, module: dict[str, str]) -> dict[str, Any]:
    config = model_json(model, name := f"{module['path']}/config.json")
    if config is None and _sort_of(module) != "Normalize":
        raise FileNotFoundError(f"{name} is missing")
    for key, value in (config or {}).items():
        is_aside = key in ("module_input_name", "module_output_name") and value != _VECTOR
        if value and (is_aside or key == "use_residual"):
            raise UnknownModule(f"its {module['path']} has {key} {value}")
    return config or {}


def _modes(config: dict[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for mode, key in MODES.items() if config.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in modes:
        if mode not in MODES:
            raise UnknownModule(f"it pools by {mode}")
    return tuple(modes)


def _layer(model: str | Path, module: dict[str, str]) -> nn.Module:
    if _sort_of(module) not in ("Dense", "Normalize"):
        raise UnknownModule(f"it has a {module['type']}")
    config, path = _config(model, module), module["path"]
    if _sort_of(module) == "Normalize":
        return Normalize()
    activation = config.get("activation_function", full_name(nn.Tanh))
    known = {full_name(each): each for each in _ACTIVATIONS}
    if activation not in known:
        raise UnknownModule(f"its {path} has the activation {activation}")
    if file := model_file(model, f"{path}/{_WEIGHTS}"):
        tensors = load_file(file)
    elif file := model_file(model, f"{path}/pytorch_model.bin"):
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    else:
        raise FileNotFoundError(f"{path}/{_WEIGHTS} is missing")
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), known[activation]())


def _write_dense(folder: Path, layer: Dense, gives_scores: bool) -> None:
    config = {
        "in_features": layer.linear.in_features,
        "out_features": layer.linear.out_features,
        "bias": layer.linear.bias is not None,
        "activation_function": full_name(type(layer.activation)),
    }
    write_json(
        folder / "config.json", config | ({"module_output_name": "scores"} if gives_scores else {})
    )
    tensors = {name: tensor.contiguous() for name, tensor in layer.state_dict().items()}
    save_file(tensors, folder / _WEIGHTS)
