"""The `model/` folder: a stock BERT and its tokenizer, with the heads in two files beside them."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from minbert_fast import families
from minbert_fast.encoder.model import load_whole
from minbert_fast.errors import InputError, first_line
from minbert_fast.model.files import DESCRIPTION, HEADS_FILE, loading, write_json
from minbert_fast.model.multitask import MultitaskModel, Spec
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.model.sentence_files import read_modules, write_modules
from minbert_fast.storing import share_weights

FORMAT_VERSION = 3
_CASED_SHARE = 0.02
_PLAINLY = {"dtype": torch.float32, "trust_remote_code": False, "attn_implementation": "sdpa"}


class Saved(NamedTuple, Generic[Spec]):
    model: MultitaskModel[Spec]
    tokenizer: Any
    max_length: int
    origin: dict[str, Any] | None = None  # The base model, and each task's data and scores.


def save_model(
    folder: Path,
    model: MultitaskModel,
    tokenizer: Any,
    max_length: int,
    origin: dict[str, Any] | None = None,
) -> None:
    save_stock(model.bert, folder)
    tokenizer.save_pretrained(folder)
    save_file(model.heads.state_dict(), folder / HEADS_FILE)
    if own := model.sentence:
        write_modules(folder, own.layout, own.layers, model.bert.config.hidden_size)
    share_weights(folder)
    tasks = {task: spec.stored() for task, spec in model.specs.items()}
    description = {"version": FORMAT_VERSION, "max_length": max_length, "tasks": tasks}
    write_json(folder / DESCRIPTION, description | {"origin": origin})


def save_stock(model: Any, folder: Path) -> None:
    """As `save_pretrained`, which would import DeepSpeed. No two of its weights may be tied."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_model(folder: Path, read_spec: Callable[[str, dict[str, Any]], Spec]) -> Saved[Spec]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give the model/ folder of a run")
    if not (folder / DESCRIPTION).is_file():
        inner = folder / "model"
        advice = f"try {inner}" if inner.is_dir() else "give the model/ folder of a run"
        raise InputError(f"{folder} has no {DESCRIPTION}; {advice}")
    specs, max_length, origin = read_description(folder / DESCRIPTION, read_spec)
    for spec in specs.values():
        if part := spec.unknown_part():
            raise InputError(
                f"{folder} uses {part}, which is not built in; load it from a script that "
                "registers it"
            )
    # Building a head draws random weights, which must not move the caller's generator.
    with loading(folder), quietly(), torch.random.fork_rng([]):
        bert = load_encoder(folder, config=load_config(folder), use_safetensors=True)
        tokenizer = load_tokenizer(folder, bert.config)
        sentence = load_sentence_modules(folder, tokenizer, bert.config)
        if sentence is None and any(x.vector_pooling == SENTENCE for x in specs.values()):
            raise FileNotFoundError("modules.json is missing")
        model = MultitaskModel(bert, specs, sentence=sentence)
        model.heads.load_state_dict(load_file(folder / HEADS_FILE))
        return Saved(model.eval(), tokenizer, max_length, origin)


def read_description(
    path: Path, read_spec: Callable[[str, dict[str, Any]], Spec]
) -> tuple[dict[str, Spec], int, dict[str, Any] | None]:
    """The heads, the length limit and the origin."""
    try:
        description = json.loads(path.read_bytes())
        if (version := description["version"]) > FORMAT_VERSION:
            raise InputError(f"{path.parent} has format {version}; upgrade minbert_fast")
        specs = {name: read_spec(name, stored) for name, stored in description["tasks"].items()}
        return specs, int(description["max_length"]), description.get("origin")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)})") from None


def load_sentence_modules(name: str | Path, tokenizer: Any, config: Any) -> SentenceModules | None:
    try:
        return read_modules(name, tokenizer, config.hidden_size, longest_sequence(config))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its sentence-transformers files are damaged ({error!r})") from None


def load_config(name: str | Path) -> Any:
    # A config could name an attention kernel, or a quantiser, for transformers to fetch and run.
    config = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=False, attn_implementation="sdpa"
    )
    if config.model_type not in families.FAMILIES:
        raise InputError(
            f"cannot use {name}: it is a {config.model_type}, not a {families.titles()}"
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"cannot use {name}: it is quantised")
    return config


def longest_sequence(config: Any) -> int:
    return families.FAMILIES[config.model_type].longest_sequence(config)


def load_encoder(name: str | Path, **options: Any) -> Any:
    """A stock encoder in fp32. `MultitaskModel` reads its weights, and never calls it."""
    loaded = load_whole(transformers.AutoModel.from_pretrained, name, **_PLAINLY, **options)
    encoder = loaded[0] if isinstance(loaded, tuple) else loaded
    # On a GPU, transformers would fetch kernels from the Hub for modules that never run here.
    if getattr(encoder, "use_kernels", False):
        encoder.use_kernels = False
    return loaded


def load_word_predictor(name: str) -> Any:
    """A stock masked language model, and what transformers says of loading it."""
    load = transformers.AutoModelForMaskedLM.from_pretrained
    return load(name, output_loading_info=True, **_PLAINLY)


def load_classifier(name: str) -> Any:
    """A stock classifier, and what transformers says of loading it."""
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return load(name, output_loading_info=True, **_PLAINLY)


def load_tokenizer(name: str | Path, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
