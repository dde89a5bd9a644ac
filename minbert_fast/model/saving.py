"""The `model/` folder: a stock encoder, its tokenizer, and beside them the heads' two files."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file

from minbert_fast import families
from minbert_fast.errors import InputError, first_line
from minbert_fast.model.bare.encoder import BareEncoder
from minbert_fast.model.files import DESCRIPTION, HEADS_FILE, write_json
from minbert_fast.model.multitask import HeadRecipe, MultitaskModel
from minbert_fast.model.opening import opened
from minbert_fast.model.pooling import SENTENCE
from minbert_fast.model.sentence_files import write_modules
from minbert_fast.model.stock_loading import load_sentence_modules
from minbert_fast.storing import share_weights

FORMAT_VERSION = 3


class Saved[Spec: HeadRecipe](NamedTuple):
    model: MultitaskModel[Spec]
    tokenizer: Any
    max_length: int
    origin: dict[str, Any] | None = None  # The base model, and each task's data and scores.
    readings: tuple[Spec, ...] = ()  # Of a stock classifier: the tasks that its one head can serve.

    def for_export(self, spec: Spec, task: str) -> "Saved[Spec]":
        """With transformers' own encoder and tokenizer, and that spec, on the host. It shares
        the weights that are there already."""
        model, tokenizer = self.model.unfrozen_twin(), self.tokenizer
        model.specs = model.specs | {task: spec}
        if isinstance(model.bert, BareEncoder):
            model.bert, tokenizer = model.bert.as_stock(), tokenizer.as_stock()
        if model.device.type != "cpu":
            model = copy.deepcopy(model).cpu()
        return self._replace(model=model, tokenizer=tokenizer)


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
    """As `save_pretrained`, which would import DeepSpeed."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    if hasattr(config, families.RUNS_OWN_CODE) and model.is_remote_code():
        folder.mkdir(parents=True, exist_ok=True)
        custom_object_save(model, folder, config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    tensors, addresses = {}, set()
    for name, tensor in model.state_dict().items():
        # safetensors refuses tied weights.
        tensors[name] = (tensor.clone() if tensor.data_ptr() in addresses else tensor).contiguous()
        addresses.add(tensor.data_ptr())
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_model[Spec: HeadRecipe](
    folder: Path, read_spec: Callable[[str, dict[str, Any]], Spec], trusts_code: bool = False
) -> Saved[Spec]:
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

    def with_heads(bert: Any, tokenizer: Any) -> Saved[Spec]:
        sentence = load_sentence_modules(folder, tokenizer, bert.config)
        if sentence is None and any(x.vector_pooling == SENTENCE for x in specs.values()):
            raise FileNotFoundError("modules.json is missing")
        model = MultitaskModel(bert, specs, sentence=sentence)
        model.heads.load_state_dict(load_file(folder / HEADS_FILE))
        return Saved(model.eval(), tokenizer, max_length, origin)

    return opened(folder, trusts_code, with_heads, use_safetensors=True)


def read_description[Spec: HeadRecipe](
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
