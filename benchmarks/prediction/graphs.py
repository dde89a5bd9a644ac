"""Builds the peers' graphs of a BERT, each as its makers advise for speed."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from minbert_fast.ops import native

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class _Classic(torch.nn.Module):
    """BERT in the shape that ONNX Runtime's optimiser knows. It does not fuse the attention that
    transformers 5 exports."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        x = self.bert.embeddings(input_ids=ids, token_type_ids=types)
        hidden = (1.0 - mask[:, None, None, :].float()) * -10000.0
        for layer in self.bert.encoder.layer:
            x = layer.attention.output(self._attend(layer.attention.self, x, hidden), x)
            x = layer.output(layer.intermediate(x), x)
        return x

    def _attend(self, own: Any, x: Tensor, hidden: Tensor) -> Tensor:
        size = own.attention_head_size
        shape = (*x.shape[:2], own.num_attention_heads, size)
        q, k, v = (
            part(x).view(shape).permute(0, 2, 1, 3) for part in (own.query, own.key, own.value)
        )
        context = F.softmax(q @ k.transpose(-1, -2) / size**0.5 + hidden, -1) @ v
        return context.permute(0, 2, 1, 3).reshape(*x.shape[:2], own.all_head_size)


def build(model: str, folder: Path, calibration: list[str]) -> None:
    """Only OpenVINO's int8 reads the `calibration` texts."""
    import nncf
    import openvino
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    bert = transformers.AutoModel.from_pretrained(model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.save_pretrained(folder)
    example = tokenizer(calibration[:2], padding=True, return_tensors="pt")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Classic(bert).eval(),
            tuple(example[name] for name in INPUTS),
            plain := folder / "plain.onnx",
            input_names=list(INPUTS),
            output_names=["states"],
            dynamic_axes={key: {0: "batch", 1: "length"} for key in (*INPUTS, "states")},
            opset_version=17,
            dynamo=False,
        )
    fused = optimize_model(
        str(plain), "bert", bert.config.num_attention_heads, bert.config.hidden_size
    )
    if fused.get_fused_operator_statistics()["Attention"] != bert.config.num_hidden_layers:
        raise RuntimeError("ONNX Runtime did not fuse the attention, so it is not at its best")
    fused.save_model_to_file(str(folder / "fp32.onnx"))
    # With the full range, its 16-bit sums saturate on a processor without VNNI.
    has_vnni = bool(native.features() & {"avx_vnni", "avx512_vnni"})
    quantize_dynamic(
        folder / "fp32.onnx",
        folder / "int8.onnx",
        per_channel=True,
        reduce_range=not has_vnni,
        extra_options={"DefaultTensorType": 1},
    )

    graph = openvino.convert_model(plain)
    openvino.save_model(graph, folder / "fp32.xml", compress_to_fp16=False)
    rows = nncf.Dataset([dict(tokenizer(text, return_tensors="np")) for text in calibration])
    quantised = nncf.quantize(graph, rows, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantised, folder / "int8.xml", compress_to_fp16=False)
