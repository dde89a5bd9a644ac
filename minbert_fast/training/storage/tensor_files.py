"""safetensors files, a tensor at a time, so that no rank needs room for a whole one.

Only the first rank touches the file, as the nodes may share no folder.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from minbert_fast.training.engines.state import Named
from minbert_fast.training.ranks import Ranks

_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}


def write(path: Path, outlines: Mapping[str, Tensor], tensors: Named) -> None:
    """`outlines` have the shapes and dtypes. The library's writer takes every tensor at once."""
    header, starts, end = {}, {}, 0
    # The widest types come first, so that every tensor is aligned.
    for name, each in sorted(outlines.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + each.nbytes
        place = starts[name], end
        header[name] = {"dtype": _CODES[each.dtype], "shape": each.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            file.seek(data_start + starts[name])
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def outlines(path: Path, ranks: Ranks) -> dict[str, Tensor]:
    """Tensors with no values."""
    dtypes = {code: dtype for dtype, code in _CODES.items()}

    def read_header() -> dict[str, tuple[list[int], str]]:
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (part.get_shape(), part.get_dtype()) for name, part in parts.items()}

    return {
        name: torch.empty(shape, dtype=dtypes[code], device="meta")
        for name, (shape, code) in ranks.on_first(read_header).items()
    }


def read(path: Path, ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Every rank gets each tensor."""
    for name, outline in outlines(path, ranks).items():
        if ranks.is_first:
            # Opened anew, as the pages that were read stay in memory while the file is mapped.
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(name)
        else:
            tensor = torch.empty_like(outline, device=ranks.device)
        yield name, ranks.from_first(tensor)
