"""Each system, as a function from texts to mean-pooled vectors. It imports only what it needs."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Embed = Callable[[list[str]], np.ndarray]

_THREADS = len(os.sched_getaffinity(0))
_BATCH_TOKENS, _LEAST_FILL = 1024, 0.9


def _ours(precision: str, model: str, folder: Path, limit: int) -> Embed:
    from minbert_fast import Predictor

    return Predictor(model, device="cpu", precision=precision).embed


def _onnx_runtime(precision: str, model: str, folder: Path, limit: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    session = onnxruntime.InferenceSession(folder / f"{precision}.onnx", options)
    return _pooling(lambda inputs: session.run(None, inputs)[0], folder, limit)


def _openvino(precision: str, model: str, folder: Path, limit: int) -> Embed:
    import openvino

    # It takes bf16 by itself where the processor has it.
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": _THREADS}
    graph = openvino.Core().compile_model(folder / f"{precision}.xml", "CPU", options)
    return _pooling(lambda inputs: graph(inputs, share_outputs=True)[0], folder, limit)


def _sentence_transformers(options: Any, model: str, folder: Path, limit: int) -> Embed:
    from sentence_transformers import SentenceTransformer

    from minbert_fast import accelerate

    stack = SentenceTransformer(model, device="cpu")
    encode: Any = (stack if options is None else accelerate(stack, **options)).encode
    return encode


def _pooling(run: Callable[[dict[str, np.ndarray]], np.ndarray], folder: Path, limit: int) -> Embed:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)

    def embed(texts: list[str]) -> np.ndarray:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        vectors: dict[int, np.ndarray] = {}
        for rows in _sorted_batches(list(map(len, tokens))):
            ids = np.zeros((len(rows), len(tokens[rows[0]])), np.int64)
            for place, row in enumerate(rows):
                ids[place, : len(tokens[row])] = tokens[row]
            mask = (ids != 0).astype(np.int64)
            states = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
            vectors |= dict(zip(rows, np.einsum("bl,blh->bh", weights, states), strict=True))
        return np.stack([vectors[row] for row in range(len(texts))])

    return embed


def _sorted_batches(lengths: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        width = lengths[batch[0]] if batch else 0
        if lengths[row] < _LEAST_FILL * width or (len(batch) + 1) * width > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(row)
    yield batch


SYSTEMS: dict[str, Callable[[str, Path, int], Embed]] = {
    "ours, fp32": partial(_ours, "fp32"),
    "ours, int8": partial(_ours, "int8"),
    "ONNX Runtime, fp32": partial(_onnx_runtime, "fp32"),
    "ONNX Runtime, int8": partial(_onnx_runtime, "int8"),
    "OpenVINO, floating point": partial(_openvino, "fp32"),
    "OpenVINO, int8": partial(_openvino, "int8"),
    "stock": partial(_sentence_transformers, None),
    "accelerate": partial(_sentence_transformers, {}),
    "accelerate, frozen": partial(_sentence_transformers, {"frozen": True}),
    "accelerate, frozen, int8": partial(
        _sentence_transformers, {"frozen": True, "precision": "int8"}
    ),
}
