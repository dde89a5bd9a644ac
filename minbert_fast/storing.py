"""What every file that we write has in common: other programs and other users can read it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def as_json(content: Any, indent: int | None = None) -> str:
    """With null for NaN and the infinities, which JSON cannot hold."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def share_weights(folder: Path) -> None:
    """safetensors ignores the umask, and lets only the owner read. A new folder follows it."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*.safetensors"):
        with suppress(PermissionError):  # A file system without modes, such as FAT.
            path.chmod(mode)
