"""Saves one task as a model of transformers or sentence-transformers, or as an ONNX graph."""

import json
from functools import partial
from pathlib import Path

from minbert_fast.errors import InputError
from minbert_fast.families import RUNS_OWN_CODE
from minbert_fast.inference.card import write_card
from minbert_fast.inference.onnx_file import write_onnx
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.model.saving import Saved
from minbert_fast.model.stock import write_tokenizer
from minbert_fast.model.stock_loading import quietly
from minbert_fast.storing import share_weights, staged

FORMATS = ("stock", "onnx")


def export_task(saved: Saved[HeadSpec], spec: HeadSpec, folder: Path, form: str = "stock") -> str:
    """Returns a program that gets our predictions from the folder."""
    if form not in FORMATS:
        raise InputError(f"format is {form!r}; expected {' or '.join(FORMATS)}")
    with quietly():
        saved = saved.for_export(spec, task := spec.task.name)
    write = partial(write_onnx, saved, spec) if form == "onnx" else spec.exporter(saved)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; export to a new one")
    with staged(folder.resolve()) as unfinished, quietly():
        path, name = (json.dumps(x, ensure_ascii=False) for x in (str(folder), unfinished.name))
        program = write(unfinished, path)
        if hasattr(saved.model.bert.config, RUNS_OWN_CODE):
            program = program.replace(f"({path})", f"({path}, trust_remote_code=True)")
        write_tokenizer(saved, unfinished)
        write_card(saved, task, unfinished, program.replace(path, name))  # It may be published.
        share_weights(unfinished)
    return program
