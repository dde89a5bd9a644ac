"""What the ops that work row by row have in common."""

import torch
from torch import Tensor

from minbert_fast.ops import memory

# A Triton program holds a whole row in registers. One limit keeps the back ends interchangeable.
MAX_NORM_WIDTH = 8192

# Rows whose parameter gradients one task adds up. Few, which keeps every core busy and the
# rounding error of a running fp32 sum small.
CHUNK_ROWS = {"cpu": 16, "triton": 8}


def check_vectors(x: Tensor, **vectors: Tensor) -> None:
    """Each vector must have one element for each column of x."""
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"the input needs at least one column; got shape {list(x.shape)}")
    for name, vector in vectors.items():
        if vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} must have shape [{x.shape[-1]}]; got {list(vector.shape)}")


def check_norm(x: Tensor, **vectors: Tensor) -> None:
    check_vectors(x, **vectors)
    if x.shape[-1] > MAX_NORM_WIDTH:
        raise ValueError(f"LayerNorm takes up to {MAX_NORM_WIDTH} columns; got {x.shape[-1]}")


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def widened(x: Tensor) -> Tensor:
    """A reference computes in at least fp32 and rounds once, as the kernels do."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Triton's own two take several microseconds a call, as they also serve within kernels.
def parts(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def chunk_sums(backend: str, grad: Tensor, vectors: int) -> Tensor:
    """Room for each chunk of rows' share of some parameter gradients: [chunks, vectors, width].

    Chunks have a fixed size and are added without atomics, so a seed fixes the result.
    """
    rows, width = grad.shape
    chunks = parts(rows, CHUNK_ROWS[backend])
    return memory.empty(grad, (chunks, vectors, width), torch.float32)
