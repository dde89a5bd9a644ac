"""What the heads' ONNX forms share. A graph takes batches that are padded on the right."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from minbert_fast.data.wording import Wording

SECOND = "second_"  # Starts the names of the inputs for a pair's second text, if it is read apart.


class Padded(NamedTuple):
    states: Tensor  # [batch, length, hidden]
    is_real: Tensor  # [batch, length]


def running(texts: Sequence[str], outputs: str, are_apart: bool = False) -> str:
    """A program's lines that set the graph's `outputs`, from an expression for each text."""
    lists, names = [f"[{each}]" for each in texts], outputs.split(", ")
    lines = [f"inputs = tokenizer({lists[0] if are_apart else ', '.join(lists)}, **options)"]
    if are_apart:
        lines.append(f"second = tokenizer({lists[1]}, **options)")
        lines.append(f'inputs.update({{f"{SECOND}{{key}}": x for key, x in second.items()}})')
    target = outputs if names[1:] else f"({outputs},)"
    return "\n".join([*lines, f"{target} = session.run({names!r}, dict(inputs))\n"])


def example(is_pair: bool, wording: Wording | None, are_apart: bool = False) -> list[str]:
    """Expressions for its texts, which show what the model does to them before its tokenizer."""
    texts = ['"How do I swim?"', '"How can I learn to swim?"'] if is_pair else ['"A fine film."']
    return [
        worded(text, wording or Wording(), has_prompt=are_apart or not place)
        for place, text in enumerate(texts)
    ]


def worded(text: str, wording: Wording, has_prompt: bool = True) -> str:
    if wording.prompt and has_prompt:
        text = f"({wording.prompt!r} + {text})"
    return f"{text}.lower()" if wording.lower_case else text
