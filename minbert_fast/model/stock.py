"""The files of stock libraries that an export of any kind may need."""

import copy
import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from minbert_fast.model.saving import Saved, save_stock

IDENTITY = "torch.nn.modules.linear.Identity"
GELU, _TANH = (f"torch.nn.modules.activation.{name}" for name in ("GELU", "Tanh"))
_POOLING_KEYS = {
    "cls": "cls_token",
    "pooler": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
}

Dense = tuple[Tensor, Tensor, str]  # Weight, bias and activation.


def write_modules(
    saved: Saved, pooling: str, folder: Path, dense: list[Dense], settings: dict[str, str]
) -> None:
    """sentence-transformers' layout, under the names that its old and new versions both read."""
    bert = saved.model.bert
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


def write_tokenizer(saved: Saved, folder: Path) -> None:
    tokenizer = copy.deepcopy(saved.tokenizer)
    tokenizer.model_max_length = saved.max_length
    types = (
        ["token_type_ids"] if saved.model.family.token_types(saved.model.bert.config) > 1 else []
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", *types, "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    tokenizer.save_pretrained(folder)


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
