"""Loads a stock encoder and its tokenizer. A model's own code runs only with `trusts_code`.

Each function imports transformers itself, so that a bare model never waits for it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from minbert_fast import families
from minbert_fast.errors import InputError, first_line, option
from minbert_fast.families.family import is_decoder
from minbert_fast.model.bare import require
from minbert_fast.model.bare.encoder import BareEncoder
from minbert_fast.model.files import model_json
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import read_modules

_CASED_SHARE = 0.02
# For a model whose weights are read, and which is never called.
_PLAINLY = {"dtype": torch.float32, "trust_remote_code": False, "attn_implementation": "eager"}


def load_config(name: str | Path, trusts_code: bool = False) -> Any:
    import transformers

    stored = model_json(name, "config.json")
    stored = stored if isinstance(stored, dict) else {}  # transformers names the fault.
    has_code = "AutoModel" in stored.get("auto_map", ())
    is_unknown = has_code and stored.get("model_type") not in transformers.CONFIG_MAPPING
    # A model that we trained with its own code says so, and no other code would be right for it.
    if not trusts_code and (is_unknown or families.RUNS_OWN_CODE in stored):
        raise InputError(
            f"cannot use {name}: only its own code can run it; if you trust that code, give "
            f"{option('trust_remote_code', True)}"
        )
    # A config could name an attention kernel, or a quantiser, for transformers to fetch and run.
    config = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=trusts_code, attn_implementation="eager"
    )
    config._attn_implementation = None  # The best that transformers ships for it.
    if has_code and trusts_code:
        setattr(config, families.RUNS_OWN_CODE, True)
    if not _is_a_text_encoder(config):
        raise InputError(f"cannot use {name}: it is a {config.model_type}, not a text encoder")
    if getattr(config, "quantization_config", None):
        raise InputError(f"cannot use {name}: it is quantised")
    return config


def _is_a_text_encoder(config: Any) -> bool:
    """A family's decoder passes, and the trainer names it."""
    from transformers.models.auto import modeling_auto

    kind = config.model_type
    if kind in families.FAMILIES:
        return True
    only_generates = (
        kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not getattr(config, "use_bidirectional_attention", False)
    )
    if only_generates or is_decoder(config) or getattr(config, "is_encoder_decoder", False):
        return False
    return all(hasattr(config, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers"))


def longest_sequence(config: Any) -> int:
    return families.of_config(config).longest_sequence(config)


def load_encoder(
    name: str | Path, config: Any, trusts_code: bool, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """In fp32, and with what transformers says of loading it."""
    import transformers

    from minbert_fast.encoder.model import load_whole

    encoder, info = load_whole(
        transformers.AutoModel.from_pretrained,
        name,
        config=config,
        dtype=torch.float32,
        trust_remote_code=trusts_code,
        output_loading_info=True,
        **options,
    )
    # On a GPU, transformers would fetch kernels from the Hub.
    if getattr(encoder, "use_kernels", False):
        encoder.use_kernels = False
    if families.of_config(config).unsupported(config):
        _try_out(name, encoder)
    return encoder, info


@torch.no_grad()
def _try_out(name: str | Path, encoder: Any) -> None:
    ids = torch.zeros(2, 8, dtype=torch.long)
    try:
        encoder.get_input_embeddings()
        shape = encoder(input_ids=ids, attention_mask=torch.ones_like(ids))[0].shape
    except Exception as error:  # It may be any model's code.
        reason = f"it does not run on token ids alone ({first_line(error)})"
        raise InputError(f"cannot use {name}: {reason}") from None
    if shape != (*ids.shape, encoder.config.hidden_size):
        raise InputError(f"cannot use {name}: it does not give a vector for each token")


def load_word_predictor(name: str) -> Any:
    """A stock masked language model, and what transformers says of loading it."""
    import transformers

    load = transformers.AutoModelForMaskedLM.from_pretrained
    return load(name, output_loading_info=True, **_PLAINLY)


def load_with_head(name: str, job: str, encoder: Any) -> Any:
    """A stock model whose class ends in `job`, such as ForTokenClassification."""
    if isinstance(encoder, BareEncoder):
        return encoder.with_head()
    import transformers

    load = getattr(transformers, f"AutoModel{job}").from_pretrained
    stock, info = load(name, output_loading_info=True, **_PLAINLY)
    if info["missing_keys"]:
        raise ValueError(
            f"its config names a {type(stock).__name__}, and it lacks "
            f"{min(info['missing_keys'])}; to start a new head, set keep_head to false in the "
            "task's settings"
        )
    return stock


def empty_model(config: Any, job: str) -> Any:
    """With random weights, and the head of that job."""
    import transformers

    with torch.random.fork_rng([]), quietly():
        return getattr(transformers, f"AutoModel{job}").from_config(config, trust_remote_code=False)


def skeleton(config: Any, job: str) -> Any:
    """An `empty_model` that takes no memory. None if transformers has none for that job."""
    require(not isinstance(config, SimpleNamespace))  # A bare model's.
    try:
        with torch.device("meta"):
            return empty_model(copy.deepcopy(config), job)
    except ValueError:
        return None


def load_sentence_modules(name: str | Path, tokenizer: Any, config: Any) -> SentenceModules | None:
    try:
        return read_modules(name, tokenizer, config.hidden_size, longest_sequence(config))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its sentence-transformers files are damaged ({error!r})") from None


def load_tokenizer(name: str | Path, config: Any, trusts_code: bool = False) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_code)
    # Without its files, transformers builds a tokenizer that reads every word as [UNK].
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files; save the tokenizer beside the model")
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"{name} embeds {config.vocab_size} tokens; its tokenizer has {len(tokenizer)}"
        )
    return tokenizer


def case_notes(name: str, tokenizer: Any) -> list[str]:
    """transformers lower-cases by default, even where the vocabulary shows that it should not."""
    if not getattr(tokenizer, "do_lower_case", False):
        return []
    words = tokenizer.get_vocab().keys() - tokenizer.all_special_tokens
    share = sum(word.isascii() and word.istitle() for word in words) / len(words)
    if share < _CASED_SHARE:
        return []
    return [
        f"{name}'s tokenizer lower-cases all text, though {share:.0%} of its words have a capital; "
        'to keep the case, put "do_lower_case": false in its tokenizer_config.json'
    ]


@contextmanager
def quietly() -> Iterator[None]:
    """What transformers would log, such as unused weights, is expected or gets a note of ours."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
