"""Keeps large token arrays on disk, under a digest of the texts and the tokenizer."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import batches, has_plain_back_end, tokenise
from minbert_fast.data.tokens import Sequences
from minbert_fast.errors import InputError, first_line
from minbert_fast.storing import staged

_SMALLEST = 10_000  # Fewer rows take under a second to tokenise.
_MAX_BYTES = 4 << 30


def cached_tokenise(
    tokenizer: Any, columns: Sequence[Sequence[Text]], max_length: int, say: Callable[[str], None]
) -> Sequences:
    # What a tokenizer does in Python cannot be put in a digest.
    if len(columns[0]) < _SMALLEST or not has_plain_back_end(tokenizer):
        return tokenise(tokenizer, columns, max_length)
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = root / "minbert_fast" / f"tokens-{_digest(tokenizer, columns, max_length)}.npz"
    try:
        with np.load(path) as stored:  # A zip file, so its checksums are verified.
            sequences = Sequences(**stored)
        with suppress(OSError):
            path.touch()
        return sequences
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        say(f"{path} does not load ({first_line(error)}), so the texts were tokenised again")
    sequences = tokenise(tokenizer, columns, max_length)
    try:
        _store(path, sequences)
    except InputError as error:
        say(f"cannot keep tokens ({error}); XDG_CACHE_HOME moves their folder")
    return sequences


def _digest(tokenizer: Any, columns: Sequence[Sequence[Text]], max_length: int) -> str:
    # Each call leaves its own truncation and padding in the tokenizer's state.
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": 0, "padding": 0}
    options = max_length, tokenizer.truncation_side, tokenizer.split_special_tokens
    digest = hashlib.sha256(json.dumps([rules, options], sort_keys=True).encode())
    for batch in batches(columns):
        digest.update(json.dumps(batch).encode())
    return digest.hexdigest()[:32]


def _store(path: Path, tokens: Sequences) -> None:
    with staged(path) as partial:
        np.savez(
            partial, ids=tokens.ids, types=tokens.types, lengths=tokens.lengths, cut=tokens.cut
        )
    total = 0
    with suppress(OSError):  # Another rank may be pruning too.
        for each in sorted(path.parent.glob("tokens-*.npz"), key=os.path.getmtime, reverse=True):
            if (total := total + each.stat().st_size) > _MAX_BYTES and each != path:
                each.unlink()
