"""The `model/` folder: a stock BERT and its tokenizer, with the heads in two files beside them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from minbert_fast.encoder.model import BertModel
from minbert_fast.errors import InputError
from minbert_fast.tasks.model import HeadSpec, MultitaskModel

FORMAT_VERSION = 1
_DESCRIPTION, _HEADS = "minbert.json", "heads.safetensors"


def save_model(folder: Path, model: MultitaskModel, tokenizer: Any, max_length: int) -> None:
    model.bert.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(model.heads.state_dict(), folder / _HEADS)
    tasks = {task: asdict(spec) for task, spec in model.specs.items()}
    description = {"version": FORMAT_VERSION, "max_length": max_length, "tasks": tasks}
    (folder / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")


def load_model(folder: Path) -> MultitaskModel:
    description = json.loads((folder / _DESCRIPTION).read_bytes())
    if description["version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format {description['version']}; upgrade minbert_fast")
    specs = {task: HeadSpec(**spec) for task, spec in description["tasks"].items()}
    model = MultitaskModel(BertModel.from_pretrained(folder), specs)
    model.heads.load_state_dict(load_file(folder / _HEADS))
    return model.eval()
