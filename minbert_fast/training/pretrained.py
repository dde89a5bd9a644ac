"""Builds the model that a run starts from, in fp32 on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from minbert_fast.encoder.model import BertModel
from minbert_fast.encoder.packed import unsupported_reason
from minbert_fast.errors import InputError, first_line
from minbert_fast.tasks.builtin import TASKS
from minbert_fast.tasks.model import MultitaskModel, WordPredictor
from minbert_fast.training.settings import Settings


def load_pretrained(settings: Settings, notes: list[str]) -> tuple[MultitaskModel, Any]:
    """The model and its tokenizer. What transformers would log about them goes into `notes`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = str(Path(settings.model).expanduser()) if settings.model[:1] == "~" else settings.model
    torch.manual_seed(settings.seed)
    with _loading(name):
        config = _checked_config(name, settings.dropout)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        bert, info = BertModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
    # Without its files, transformers builds a tokenizer that reads every word as [UNK].
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files; save the tokenizer beside the model")
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"{name} embeds {config.vocab_size} tokens; its tokenizer has {len(tokenizer)}"
        )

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
        bert.gradient_checkpointing_enable({"use_reentrant": False})
    bert.graph_replay = settings.graph_replay
    return model, tokenizer


def _checked_config(name: str, dropout: float | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_bert = config.model_type == "bert"
    reason = unsupported_reason(config) if is_bert else f"it is a {config.model_type}, not a BERT"
    if reason:
        raise InputError(f"cannot train {name}: {reason}")
    if dropout is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
        config.classifier_dropout = None
    return config


def _word_predictor(name: str, notes: list[str]) -> WordPredictor:
    with _loading(name):
        stock, info = transformers.BertForMaskedLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    if any(key.startswith("cls.predictions.transform") for key in info["missing_keys"]):
        notes.append(
            f"{name} has no masked-language-model head, so that starts from random weights"
        )
    return WordPredictor(stock.cls.predictions.transform, stock.cls.predictions.bias.data)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        where = "" if Path(name).is_dir() else " is not a folder here, and from the Hub it"
        raise InputError(f"model {name}{where} does not load: {first_line(error)}") from None
