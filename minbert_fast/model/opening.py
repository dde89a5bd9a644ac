"""Opens a model's encoder and tokenizer for prediction: bare if it can, or through transformers."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from minbert_fast.model import stock_loading
from minbert_fast.model.bare import Unrecognised, require
from minbert_fast.model.bare.encoder import BareEncoder
from minbert_fast.model.bare.tokenizer import BareTokenizer
from minbert_fast.model.files import loading


def opened[Opened](
    name: str | Path, trusts_code: bool, finish: Callable[[Any, Any], Opened], **options: Any
) -> Opened:
    """What `finish` makes of the encoder and the tokenizer. It may raise `Unrecognised` for bare
    ones. `options` are for transformers."""
    # Building a head draws random weights, which must not move the caller's generator.
    with loading(name), torch.random.fork_rng([]):
        with suppress(Unrecognised):
            return finish(*_bare(name))
        with stock_loading.quietly():
            config = stock_loading.load_config(name, trusts_code)
            bert, _ = stock_loading.load_encoder(name, config, trusts_code, **options)
            for parameter in bert.parameters():  # Or it would change with its file.
                parameter.data = parameter.data.clone()
            return finish(bert, stock_loading.load_tokenizer(name, bert.config, trusts_code))


def _bare(name: str | Path) -> tuple[BareEncoder, BareTokenizer]:
    try:
        tokenizer = BareTokenizer(name)
        encoder = BareEncoder(name)
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # A damaged file.
        raise Unrecognised from error
    require(len(tokenizer) <= encoder.config.vocab_size)
    return encoder, tokenizer
