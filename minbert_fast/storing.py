"""What every file that we write has in common: it is whole or absent, and others can read it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from minbert_fast.errors import InputError, first_line


def as_json(content: Any, indent: int | None = None) -> str:
    """With null for NaN and the infinities, which JSON cannot hold."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def share_weights(folder: Path) -> None:
    """safetensors ignores the umask, and lets only the owner read. A new folder follows it."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*.safetensors"):
        with suppress(PermissionError):  # A file system without modes, such as FAT.
            path.chmod(mode)


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot write to {path}: {cause}{advice}") from None


@contextmanager
def staged(final: Path, advice: str = "") -> Iterator[Path]:
    """A path for a file or a folder, which takes the name `final` once it is complete."""
    with writing(final, advice):
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", final.parent) as scratch:
            yield (partial := Path(scratch, final.name))
            partial.replace(final)
