"""The dropout mask: a hash of (seed, row, column), the same on every back end.

A backward pass recomputes the mask from the seed, so none is stored. The hash is MurmurHash3's
32-bit finaliser over a Weyl sequence: two multiplications an element, where Philox takes ten.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
_LEVELS = 1 << 24


class Drawn(NamedTuple):
    """A rate whose seed is already drawn. The ops take one in place of a rate."""

    rate: float
    seed: Tensor | None


def draw_together(rates: Sequence[float], device: torch.device) -> list[Drawn]:
    """In one launch. On a CPU the seeds are those that one draw after another gives."""
    count = sum(rate > 0 for rate in rates)
    seeds = iter(torch.randint(1 << 62, (count,), device=device).unbind() if count else ())
    return [Drawn(_checked(rate), next(seeds) if rate > 0 else None) for rate in rates]


def drawn(dropout: float | Drawn, device: torch.device) -> Drawn:
    return dropout if isinstance(dropout, Drawn) else Drawn(dropout, draw_seed(dropout, device))


def rate_of(dropout: float | Drawn) -> float:
    return dropout.rate if isinstance(dropout, Drawn) else _checked(dropout)


def draw_seed(rate: float, device: torch.device) -> Tensor | None:
    """Draws from torch's generator, so `torch.manual_seed` and activation checkpointing work."""
    return torch.randint(1 << 62, (), device=device) if _checked(rate) > 0 else None


def _checked(rate: float) -> float:
    if not 0.0 <= rate <= 1.0:
        raise ValueError(f"dropout must be from 0 to 1; got {rate}")
    return rate


def threshold_and_scale(rate: float) -> tuple[int, float]:
    """An element is kept, times the scale, when its 24 random bits reach the threshold."""
    return round(rate * _LEVELS), 1.0 / (1.0 - rate) if rate < 1 else 0.0


def keep_mask(seed: Tensor, rate: float, rows: Tensor, width: int) -> Tensor:
    """rows: int64 row numbers of any shape. Returns bool [*rows.shape, width]."""
    keys = scramble(scramble(rows + (seed & _LOW_32)) ^ (seed >> 32))
    columns = torch.arange(width, device=rows.device)
    bits = scramble(keys[..., None] + columns * 0x9E3779B9)
    return bits >> 8 >= threshold_and_scale(rate)[0]


def reference(x: Tensor, rate: float, seed: Tensor | None, rows: Tensor | None = None) -> Tensor:
    """Drops elements of x: [..., width]. By default x is a matrix whose rows count from 0."""
    if seed is None:
        return x
    rows = torch.arange(len(x), device=x.device) if rows is None else rows
    return x * keep_mask(seed, rate, rows, x.shape[-1]) * threshold_and_scale(rate)[1]


def scramble(x: Tensor) -> Tensor:
    x = x & _LOW_32
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32
    return x ^ (x >> 16)
