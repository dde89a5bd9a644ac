"""The int8 matrix product, in plain PyTorch. The kernels give these results bit for bit.

A line is a row of either operand, along which the product sums. BERT's lines hold a few values far
above the rest, which would leave the rest no precision. So both operands are first rotated in the
same way, which keeps their product and spreads those values out (HALO, Ashkboos et al., 2025).
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.ops.dropout import scramble

_MAX_SLAB, _SLAB_STEP = 1024, 256
# A slab is rotated in pieces of three or four blocks, whose size is a power of two.
_PIECES = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 32)
_SMALLEST_PEAK = 2.0**-100
_LIMIT = 127
_OUTLIERS = 2
# These keep the sum of any 16 products within 16 bits. csrc/product/quantised.h derives them.
_NARROW_LIMIT, _PAIR_LIMIT, _GROUP_LIMIT, _GROUP = 107, 152, 179, 16


def product(left: Tensor, right: Tensor, spared: bool = False, is_narrow: bool = False) -> Tensor:
    """left right^T, in fp32. left: [m, depth]. right: [n, depth].

    With `spared`, the two largest elements of each of left's lines are multiplied in fp32. The
    tokens that attention rests on, such as [SEP], have 99% of their sum of squares in those two.
    """
    total = left.new_zeros((len(left), len(right)), dtype=torch.float32)
    for a, b in zip(_slabs(left), _slabs(right), strict=True):
        places = _largest(a, _OUTLIERS if spared else 0)
        a_integers, a_scales = quantise(rotate(a.scatter(1, places, 0)), is_narrow)
        b_integers, b_scales = quantise(rotate(b), is_narrow)
        with torch.autocast(left.device.type, enabled=False):
            sums = a_integers @ b_integers.T  # They are below 2^24, so fp32 adds them exactly.
        total += sums * a_scales * b_scales.T
        for place in places.T:
            total += a.gather(1, place[:, None]) * b.T[place]
    return total


def rotate(slab: Tensor) -> Tensor:
    """Each row times one orthogonal matrix."""
    # Without the signs, Hadamard's transform would gather a row's mean in one element.
    rest = slab * (1 - 2 * (scramble(torch.arange(slab.shape[1], device=slab.device)) >> 31))
    pieces = []
    while rest.shape[1]:
        size = next(size for size in _PIECES if size <= rest.shape[1])
        blocks = rest[:, :size].unflatten(1, (4 if size % 3 else 3, -1))
        pieces.append(_reflect(_hadamard(blocks)).flatten(1) * blocks.shape[2] ** -0.5)
        rest = rest[:, size:]
    return torch.cat(pieces, 1)


def quantise(rows: Tensor, is_narrow: bool = False) -> tuple[Tensor, Tensor]:
    """Integers, held in fp32, and a column of scales. A row that is not finite gets a NaN scale.

    `is_narrow` is for processors with no dot-product instruction, which sum in 16 bits.
    """
    peak = rows.abs().amax(1, keepdim=True)
    limit = torch.full_like(peak, _NARROW_LIMIT if is_narrow else _LIMIT)
    factor = limit / (peak.clamp(min=_SMALLEST_PEAK) + (peak - peak))
    if is_narrow:
        factor = factor / _excess(rows.abs() * factor)
    return (rows * factor).round().nan_to_num(0), factor.reciprocal()


def _slabs(matrix: Tensor) -> Iterator[Tensor]:
    """About equal runs of columns. A line has a scale for each. Zeros fill up the last."""
    count = -(-matrix.shape[1] // _MAX_SLAB)
    for slab in matrix.split(-(-matrix.shape[1] // (count * _SLAB_STEP)) * _SLAB_STEP, dim=1):
        yield F.pad(slab.float(), (0, -slab.shape[1] % _PIECES[-1]))


def _largest(slab: Tensor, count: int) -> Tensor:
    """Their columns. Of magnitudes that differ only in their last ten bits, the later wins."""
    columns = torch.arange(slab.shape[1], device=slab.device)
    return (slab.abs().view(torch.int32) & -_MAX_SLAB | columns).topk(count).indices


def _hadamard(blocks: Tensor) -> Tensor:
    """Along the last axis, and not normalised."""
    for stage in range(blocks.shape[-1].bit_length() - 1):
        a, b = blocks.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        blocks = torch.stack([a + b, a - b], -2).flatten(-3)
    return blocks


def _reflect(blocks: Tensor) -> Tensor:
    """Householder's reflection mixes the blocks almost evenly, and takes a count of three too."""
    return blocks - _added_in_order(blocks, 1)[:, None] * (2 / blocks.shape[1])


def _excess(sizes: Tensor) -> Tensor:
    """How many times each row is over the limits for a pair's sum and a group's length."""
    a, b = sizes.unflatten(1, (-1, _GROUP // 2, 2)).unbind(-1)
    pairs = (a + b).amax((1, 2)).double()
    groups = _added_in_order(a * a + b * b, 2).amax(1).double().sqrt().float().double()
    return torch.maximum(pairs / _PAIR_LIMIT, groups / _GROUP_LIMIT).float().clamp(min=1)[:, None]


def _added_in_order(values: Tensor, axis: int) -> Tensor:
    """`Tensor.sum` rounds in an order of its own."""
    first, *others = values.unbind(axis)
    return sum(others, first)
