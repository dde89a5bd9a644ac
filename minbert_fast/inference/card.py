"""An export's README.md, in the form of a model card on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

from minbert_fast.inference import onnx_file
from minbert_fast.kinds.head import HeadSpec
from minbert_fast.kinds.structured import Structured
from minbert_fast.kinds.tagging.kind import Tagging
from minbert_fast.model.saving import Saved

_PIPE = r"\|"  # Within a cell.
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")


def write_card(saved: Saved[HeadSpec], task: str, folder: Path, program: str) -> None:
    """After the rest of `folder` is written."""
    spec, origin = saved.model.specs[task], saved.origin or {}
    own, base = origin.get("tasks", {}).get(task), origin.get("base_model", "")
    is_stacked, is_onnx = ((folder / x).exists() for x in ("modules.json", onnx_file.FILE))
    library = "sentence-transformers" if is_stacked else "transformers"
    metadata = {
        "library_name": "onnx" if is_onnx else library,
        "pipeline_tag": "sentence-similarity" if spec.separate else spec.pipeline,
    }
    if origin.get("is_from_the_hub") and _HUB_NAME.fullmatch(base):
        metadata["base_model"] = base
    columns = " and ".join(map(_code, spec.task.text_columns))
    kind = spec.task.kind
    job = (
        kind.summary if isinstance(kind, Structured) else f"{_code(kind.column)}, as {kind.summary}"
    )
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(x)}" for key, x in metadata.items()), "---"]),
        f"# {task}",
        f"This model reads {columns}, up to {saved.max_length} tokens, and predicts "
        f"{job}. It was fine-tuned with "
        f"minbert_fast{f' from {_code(base)}' if base else ''}.",
        "## Use",
        "\n".join(f"    {line}".rstrip() for line in program.splitlines()),
        *_threshold(spec, is_onnx),
        *(_results(own) if own else ["Its data's size and its scores were not recorded."]),
        *_labels(spec, own),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8", "replace")


def _threshold(spec: HeadSpec, is_onnx: bool) -> list[str]:
    if not spec.decision:
        return []
    if is_onnx:
        return ["The output `predictions` applies the thresholds that dev chose."]
    if isinstance(spec.decision["threshold"], dict):
        return ["Each label's threshold is built into its bias, so that it lies at one half."]
    return [
        f"The decision threshold, a probability of {spec.decision['threshold']:.3g}, is built into "
        "these lines or into the last layer's bias. In the bias, it shifts the probabilities so "
        "that the threshold lies at one half."
    ]


def _results(own: dict[str, Any]) -> list[str]:
    data = (
        f"It was trained on {own['train_examples']:,} examples, and scored on "
        f"{own['dev_examples']:,} others. Those also chose its weights, so the scores are a little "
        "optimistic."
    )
    if own["learnt_dev_too"]:
        data += " After the scoring, it learnt from them too."
    rows = [
        (name, f"{score:.3f}", f"{own['constant'][name]:.3f}" if own["constant"] else "")
        for name, score in own["scores"].items()
    ]
    return ["## Data and scores", data, _table(("Score", "This model", "A constant answer"), rows)]


def _labels(spec: HeadSpec, own: dict[str, Any] | None) -> list[str]:
    kind = spec.task.kind
    counts = own["labels"].get("classes", {}) if own else {}
    if isinstance(kind, Tagging):
        return ["## Labels", f"The types are {', '.join(map(_code, kind.types))}."]
    if not (names := getattr(kind, "names", ())):
        return ["## Labels", f"A label is {kind}."]
    rows = [(_code(name), f"{counts[name]:,}" if name in counts else "") for name in names]
    return ["## Labels", _table(("Class", "Training examples"), rows)]


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(x.replace('|', _PIPE) for x in line)} |" for line in lines)


def _code(text: str) -> str:
    """A user's text as a code span, in which Markdown and HTML do nothing."""
    fence = "`" * (1 + max(map(len, re.findall("`*", text))))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
