"""Saves one task as an ONNX graph: the encoder, the pooling and the head, for any batch."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minbert_fast.errors import InputError, first_line
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.kinds.padded import SECOND, Padded
from minbert_fast.model.saving import Saved
from minbert_fast.process import kept_environment

FILE = "model.onnx"
_OPSET = 18
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_TOLERANCE = 1e-3


class _Graph(nn.Module):
    def __init__(self, saved: Saved[HeadSpec], spec: HeadSpec) -> None:
        super().__init__()
        self.model, self._spec = saved.model, spec
        has_types = saved.model.family.token_types(saved.model.bert.config) > 1
        self.keys = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
        self.prefixes = ["", SECOND][: spec.padded_inputs]

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        sides = []
        for prefix in self.prefixes:
            own = {key: inputs[prefix + key] for key in self.keys}
            sides.append(Padded(self.model.bert(**own)[0], own["attention_mask"] != 0))
        return self._spec.padded_outputs(self.model, sides)


def write_onnx(saved: Saved[HeadSpec], spec: HeadSpec, folder: Path, name: str) -> str:
    """Returns a program that uses the folder of that quoted name."""
    if lacking := [each for each in _PACKAGES if find_spec(each) is None]:
        raise InputError(f"ONNX needs {lacking[0]}; install minbert-fast[onnx]")
    graph, limit = _Graph(saved, spec).eval(), saved.max_length
    traced = _batch(graph, saved, 3, min(limit, 12))
    with torch.no_grad():
        outputs = list(graph(traced))
    axes = {
        prefix + key: {0: "batch", 1: f"{prefix}length"}
        for prefix in graph.prefixes
        for key in graph.keys
    }
    try:
        with _silence():
            program = torch.onnx.export(
                graph,
                (),
                kwargs={"inputs": traced},
                input_names=list(traced),
                output_names=outputs,
                dynamic_shapes={"inputs": axes},
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(f"{spec.task.name} has no ONNX form: {reason}") from None
    assert program is not None
    folder.mkdir()
    program.save(folder / FILE)
    with kept_environment():
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The user did not ask for it to run.
        for rows, length in ((1, 4), (4, min(limit, 150))):
            _check(folder / FILE, graph, _batch(graph, saved, rows, length))
    return _program(saved, spec, name)


def _batch(graph: _Graph, saved: Saved[HeadSpec], rows: int, length: int) -> dict[str, Tensor]:
    """Random tokens. All rows but the first are padded, and a second input is shorter."""
    generator, tokenizer = torch.Generator().manual_seed(0), saved.tokenizer
    inputs: dict[str, Tensor] = {}
    for side, prefix in enumerate(graph.prefixes):
        width = length - side
        mask = torch.arange(width) < (width - torch.arange(rows) * width // rows)[:, None]
        ids = torch.randint(len(tokenizer), (rows, width), generator=generator)
        own = ids.where(mask, tokenizer.pad_token_id or 0), mask.long(), ids % 2 * mask
        inputs |= {prefix + key: x for key, x in zip(graph.keys, own, strict=False)}
    return inputs


@torch.no_grad()
def _check(path: Path, graph: _Graph, inputs: dict[str, Tensor]) -> None:
    """On shapes other than the traced one, which a model's code may have fixed in the graph."""
    import onnxruntime

    expected = {key: x.numpy() for key, x in graph(inputs).items() if x.is_floating_point()}
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        found = session.run(list(expected), {key: x.numpy() for key, x in inputs.items()})
    except Exception as error:  # Its errors share no class.
        raise InputError(f"ONNX Runtime cannot run the graph: {first_line(error)}") from None
    for (key, wanted), given in zip(expected.items(), found, strict=True):
        if given.shape != wanted.shape or not np.allclose(given, wanted, _TOLERANCE, _TOLERANCE):
            raise InputError(f"the graph's {key} under ONNX Runtime differ from the model's")


def _program(saved: Saved[HeadSpec], spec: HeadSpec, name: str) -> str:
    sentence = saved.model.sentence
    wording = sentence.layout.wording() if sentence else None
    return (
        "import onnxruntime\n"
        "from transformers import AutoTokenizer\n\n"
        f"folder = {name}\n"
        "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
        f'session = onnxruntime.InferenceSession(f"{{folder}}/{FILE}")\n'
        'options = {"padding": True, "truncation": True, "return_tensors": "np"}\n'
        f"{spec.onnx_program(wording)}"
    )


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter logs its own workings, which tell a user nothing."""
    loggers: list[Any] = list(map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")))
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
