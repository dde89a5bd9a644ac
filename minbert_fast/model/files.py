"""Single files of a model, which may be a folder or a name on the Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError

from minbert_fast.errors import InputError, first_line

DESCRIPTION, HEADS_FILE = "minbert.json", "heads.safetensors"  # Of a run's model/ folder.


def model_file(model: str | Path, name: str) -> Path | None:
    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(str(model), name))
    except EntryNotFoundError:
        return None


def model_json(model: str | Path, name: str) -> Any:
    """None if the model has no such file."""
    path = model_file(model, name)
    return path and json.loads(path.read_bytes())


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"model {name} needs a package: {first_line(error)}") from None
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        where = "" if Path(name).is_dir() else " is not a folder here, and from the Hub it"
        raise InputError(f"model {name}{where} does not load: {first_line(error)}") from None
