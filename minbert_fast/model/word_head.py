"""Builds and loads a family's masked-word head."""

from typing import Any

import torch
from torch import nn

from minbert_fast.errors import InputError
from minbert_fast.families import of_config, titles
from minbert_fast.families.family import Family
from minbert_fast.families.unlisted import Unlisted
from minbert_fast.model.files import loading
from minbert_fast.model.multitask import WordPredictor
from minbert_fast.model.stock_loading import load_word_predictor, skeleton


def new_word_head(config: Any) -> WordPredictor:
    family, name = of_config(config), config.name_or_path
    _check_family(name, family)
    if not getattr(config, "tie_word_embeddings", True) or not getattr(
        config, "decoder_bias", True
    ):
        raise InputError(f"the masked-word head of {name} is not its word table and a bias")
    transform, _ = family.word_predictor(skeleton(config, "ForMaskedLM"))
    for layer in transform.to_empty(device="cpu").modules():
        if isinstance(layer, nn.Linear | nn.LayerNorm):
            layer.reset_parameters()
    return WordPredictor(transform, torch.zeros(config.vocab_size))


def load_word_head(name: str, family: Family, notes: list[str]) -> WordPredictor:
    _check_family(name, family)
    with loading(name):
        stock, info = load_word_predictor(name)
    transform, bias = family.word_predictor(stock)
    missing = {param for key, param in stock.named_parameters() if key in info["missing_keys"]}
    if not missing.isdisjoint(transform.parameters()):
        notes.append(
            f"{name} has no masked-language-model head, so that starts from random weights"
        )
    return WordPredictor(transform, bias)


def _check_family(name: str, family: Family) -> None:
    if isinstance(family, Unlisted):
        raise InputError(
            f"masked words need the masked-word head of a {titles()}, and {name} is none"
        )
