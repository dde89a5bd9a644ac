"""The files of stock libraries that an export of any kind may need."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.saving import Saved, save_stock
from minbert_fast.model.sentence import Dense, Layout
from minbert_fast.model.sentence_files import full_name, write_modules
from minbert_fast.model.stock_loading import empty_model

IDENTITY = full_name(nn.Identity)


def with_our_encoder(saved: Saved, config: Any, job: str) -> Any:
    """A stock model whose head is still to be filled."""
    stock, state = empty_model(config, job), saved.model.bert.state_dict()
    lacking = stock.base_model.load_state_dict(state, strict=False).missing_keys
    assert all(key.startswith("pooler.") for key in lacking), lacking
    return stock


def name_outputs(config: Any, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def write_sentence_model(
    saved: Saved, pooling: str, folder: Path, last_layers: list[Dense], settings: dict[str, Any]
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
    tokenizer.model_max_length, tokenizer.padding_side = saved.max_length, "right"
    types = (
        ["token_type_ids"] if saved.model.family.token_types(saved.model.bert.config) > 1 else []
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", *types, "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    tokenizer.save_pretrained(folder)
