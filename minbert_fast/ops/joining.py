"""Joins and casts a layer's weights for a GPU's products, in one launch each way.

Autocast takes a launch for each tensor, and another for its gradient.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from minbert_fast.ops import modes

Groups = Sequence[Sequence[Tensor]]


def can_join(tensors: Sequence[Tensor]) -> bool:
    """A compiler fuses such casts by itself, and a transform could not follow them."""
    if torch.compiler.is_compiling() or modes.transform_reason():
        return False
    kinds = {(each.device, each.dtype) for each in tensors}
    return len(kinds) == 1 and all(map(modes.is_plain, tensors))


def join(groups: Groups, dtype: torch.dtype) -> list[Tensor]:
    """Each group's tensors, laid end to end along their first axis."""
    changes = [len(group) > 1 or group[0].dtype != dtype for group in groups]
    changed = [group for group, changes_it in zip(groups, changes, strict=True) if changes_it]
    sizes = [[part.shape[0] for part in group] for group in changed]
    parts = [part for group in changed for part in group]
    made = iter(_Join.apply(sizes, dtype, *parts) if parts else ())
    return [next(made) if x else group[0] for group, x in zip(groups, changes, strict=True)]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: list[list[int]], dtype: torch.dtype, *parts: Tensor) -> Any:
        ctx.sizes, ctx.stored = sizes, parts[0].dtype
        joined, frozen = [], []
        for start, end in pairwise(accumulate(map(len, sizes), initial=0)):
            group = parts[start:end]
            shape = sum(part.shape[0] for part in group), *group[0].shape[1:]
            joined.append(group[0].new_empty(shape, dtype=dtype))
            if not any(part.requires_grad for part in group):
                frozen.append(joined[-1])
        torch._foreach_copy_(_split(joined, sizes), list(parts))
        ctx.mark_non_differentiable(*frozen)  # Or its product would compute a gradient for it.
        ctx.set_materialize_grads(False)
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        given = [grad for grad in grads if grad is not None]
        if not given or given[0].dtype == ctx.stored or modes.needs_torch_gradient(given[0]):
            cast = [grad.to(ctx.stored) for grad in given]
        else:
            cast = [grad.new_empty(grad.shape, dtype=ctx.stored) for grad in given]
            torch._foreach_copy_(cast, given)
        parts: list[Tensor | None] = []
        for grad, sizes in zip(grads, ctx.sizes, strict=True):
            parts += [None] * len(sizes) if grad is None else _parts(cast.pop(0), sizes)
        return None, None, *parts


def _split(joined: list[Tensor], sizes: list[list[int]]) -> list[Tensor]:
    return [part for whole, own in zip(joined, sizes, strict=True) for part in _parts(whole, own)]


def _parts(whole: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return (whole,) if len(sizes) == 1 else whole.split_with_sizes(sizes)
