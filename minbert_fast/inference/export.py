"""Saves one task as a model of transformers or sentence-transformers. Needs only the first."""

import json
from pathlib import Path

from minbert_fast.errors import InputError
from minbert_fast.families import RUNS_OWN_CODE
from minbert_fast.inference.card import write_card
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.model.saving import Saved
from minbert_fast.model.stock import write_tokenizer
from minbert_fast.storing import share_weights, staged


def export_task(saved: Saved[HeadSpec], task: str, folder: Path) -> str:
    """Returns a program that gets our predictions from the folder."""
    write = saved.model.specs[task].exporter(saved)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; export to a new one")
    with staged(folder.resolve()) as partial:
        path, name = (json.dumps(x, ensure_ascii=False) for x in (str(folder), partial.name))
        program = write(partial, path)
        if hasattr(saved.model.bert.config, RUNS_OWN_CODE):
            program = program.replace(f"({path})", f"({path}, trust_remote_code=True)")
        write_tokenizer(saved, partial)
        write_card(saved, task, partial, program.replace(path, name))  # It may be published.
        share_weights(partial)
    return program
