"""The files of stock libraries that an export of any kind may need."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.saving import Saved, save_stock
from minbert_fast.model.sentence import Dense, Layout
from minbert_fast.model.sentence_files import full_name, write_modules

IDENTITY = full_name(nn.Identity)


def write_sentence_model(
    saved: Saved, pooling: str, folder: Path, last_layers: list[Dense], settings: dict[str, str]
) -> None:
    """For sentence-transformers."""
    bert, own = saved.model.bert, saved.model.sentence
    layers: list[nn.Module] = []
    if pooling == SENTENCE and own:
        layout, layers = own.layout, list(own.layers)
    elif pooling == "pooler":
        layout = Layout(("cls",), saved.max_length)
        layers = [Dense(bert.pooler.dense.weight, bert.pooler.dense.bias, nn.Tanh())]
    else:
        layout = Layout((pooling,), saved.max_length)
    save_stock(bert, folder)
    layout = replace(layout, settings=layout.settings | settings)
    write_modules(folder, layout, [*layers, *last_layers], bert.config.hidden_size)


def write_tokenizer(saved: Saved, folder: Path) -> None:
    tokenizer = copy.deepcopy(saved.tokenizer)
    tokenizer.model_max_length = saved.max_length
    types = (
        ["token_type_ids"] if saved.model.family.token_types(saved.model.bert.config) > 1 else []
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", *types, "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    tokenizer.save_pretrained(folder)
