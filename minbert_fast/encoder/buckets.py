"""Rounds batches up to a few sizes, as a CUDA graph's shapes are fixed."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.ops import Packing
from minbert_fast.ops.rows import power_of_two

_FEWEST_TOKENS, _FEWEST_SEQUENCES = 64, 8
_PER_DOUBLING = 4


def rounded(count: int, least: int = _FEWEST_SEQUENCES) -> int:
    step = power_of_two(max(count, least)) // (2 * _PER_DOUBLING)
    return max(count + -count % step, least)


def filled_packing(lengths: Sequence[int]) -> Packing:
    """On the host, with filler sequences at its end. Nothing reads their states, so they add
    nothing to a gradient."""
    spare = rounded(sum(lengths), _FEWEST_TOKENS) - sum(lengths)
    # Enough for any remainder, so that their number follows from the batch size alone.
    fillers = rounded(len(lengths) + len(lengths) // _PER_DOUBLING + 1) - len(lengths)
    share, rest = divmod(spare, fillers)
    packing = Packing([*lengths, *(share + (index < rest) for index in range(fillers))])
    packing.max_length = power_of_two(max(_FEWEST_TOKENS, *lengths))
    return packing


def filled(tokens: PackedTokens) -> PackedTokens:
    """Its packing is on the host."""
    packing = filled_packing(tokens.packing.lengths)
    columns = tokens.ids, tokens.types, tokens.positions
    ids, types, positions = (padded(column, packing.tokens) for column in columns)
    return PackedTokens(ids, types, positions, packing)


def padded(values: Tensor, count: int) -> Tensor:
    return F.pad(values.long(), (0, count - values.shape[0]))
