"""The `model/` folder: a stock BERT and its tokenizer, with the heads in two files beside them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from minbert_fast.encoder.model import load_whole
from minbert_fast.errors import InputError, first_line
from minbert_fast.tasks.model import HeadSpec, MultitaskModel

FORMAT_VERSION = 1
_DESCRIPTION, _HEADS = "minbert.json", "heads.safetensors"


class Saved(NamedTuple):
    model: MultitaskModel
    tokenizer: Any
    max_length: int


def save_model(folder: Path, model: MultitaskModel, tokenizer: Any, max_length: int) -> None:
    model.bert.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(model.heads.state_dict(), folder / _HEADS)
    tasks = {task: asdict(spec) for task, spec in model.specs.items()}
    description = {"version": FORMAT_VERSION, "max_length": max_length, "tasks": tasks}
    (folder / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")


def load_model(folder: Path) -> Saved:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give the model/ folder of a run")
    if not (folder / _DESCRIPTION).is_file():
        inner = folder / "model"
        advice = f"try {inner}" if inner.is_dir() else "give the model/ folder of a run"
        raise InputError(f"{folder} has no {_DESCRIPTION}; {advice}")
    try:
        description = json.loads((folder / _DESCRIPTION).read_bytes())
        if (version := description["version"]) <= FORMAT_VERSION:
            specs = {task: HeadSpec(**spec) for task, spec in description["tasks"].items()}
            max_length = int(description["max_length"])
            for task, spec in specs.items():
                spec.build_head(task, 1, 0.0)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / _DESCRIPTION} is damaged ({first_line(error)})") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}; upgrade minbert_fast")
    with loading(folder):
        model = MultitaskModel(load_encoder(folder, use_safetensors=True), specs)
        model.heads.load_state_dict(load_file(folder / _HEADS))
        return Saved(model.eval(), load_tokenizer(folder, model.bert.config), max_length)


def load_encoder(name: str | Path, **options: Any) -> Any:
    """A stock encoder in fp32. `MultitaskModel` reads its weights, and never calls it."""
    load = transformers.AutoModel.from_pretrained
    return load_whole(load, name, dtype=torch.float32, trust_remote_code=False, **options)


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


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        where = "" if Path(name).is_dir() else " is not a folder here, and from the Hub it"
        raise InputError(f"model {name}{where} does not load: {first_line(error)}") from None
