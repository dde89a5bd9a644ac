"""Builds the model that a run starts from, in fp32 on the host."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from minbert_fast.encoder import family
from minbert_fast.encoder.packed import unsupported_reason
from minbert_fast.errors import InputError
from minbert_fast.tasks.builtin import TASKS
from minbert_fast.tasks.model import MultitaskModel, WordPredictor
from minbert_fast.tasks.saving import load_encoder, load_tokenizer, loading
from minbert_fast.training.settings import Settings


def load_pretrained(settings: Settings, notes: list[str]) -> tuple[MultitaskModel, Any]:
    """The model and its tokenizer. What transformers would log about them goes into `notes`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = str(Path(settings.model).expanduser()) if settings.model[:1] == "~" else settings.model
    torch.manual_seed(settings.seed)
    with loading(name):
        config = _checked_config(name, settings.dropout)
        bert, info = load_encoder(name, config=config, output_loading_info=True)
        tokenizer = load_tokenizer(name, config)

    specs = {
        task: chosen.head_spec(TASKS[task], config.hidden_size)
        for task, chosen in settings.active_tasks.items()
    }
    if info["missing_keys"] and any(spec.pooling == "pooler" for spec in specs.values()):
        notes.append(f"{name} has no pooler, so that starts from random weights")
    own_rate = config.classifier_dropout
    model = MultitaskModel(
        bert, specs, config.hidden_dropout_prob if own_rate is None else own_rate
    )
    if any(stage.objective == "mlm" for stage in settings.stages):
        model.mlm = _word_predictor(name, notes)
    if settings.activation_checkpointing:
        # transformers renamed it within version 5.
        enable = getattr(
            bert, "activation_checkpointing_enable", bert.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    bert.graph_replay = settings.graph_replay
    return model, tokenizer


def _checked_config(name: str, dropout: float | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in family.FAMILIES:
        raise InputError(f"cannot train {name}: it is a {config.model_type}, not a {family.NAMES}")
    if reason := unsupported_reason(config):
        raise InputError(f"cannot train {name}: {reason}")
    if dropout is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
        config.classifier_dropout = None
    return config


def _word_predictor(name: str, notes: list[str]) -> WordPredictor:
    with loading(name):
        stock, info = transformers.AutoModelForMaskedLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    if any(key.endswith("dense.weight") for key in info["missing_keys"]):
        notes.append(
            f"{name} has no masked-language-model head, so that starts from random weights"
        )
    if stock.config.model_type == "bert":
        return WordPredictor(stock.cls.predictions.transform, stock.cls.predictions.bias.data)
    head = stock.lm_head
    return WordPredictor(nn.Sequential(head.dense, nn.GELU(), head.layer_norm), head.bias.data)
