"""One vector for each sequence of a packed batch."""

import torch
from torch import Tensor

from minbert_fast.families.views import Encoder


class Pooling:
    # When it reads only each sequence's first token, the last layer can skip the others.
    first_token_only = False

    def __call__(self, encoder: Encoder, states: Tensor, offsets: Tensor) -> Tensor:
        """states: [tokens, hidden]. offsets: [sequences + 1]. Returns [sequences, hidden]."""
        raise NotImplementedError


class FirstToken(Pooling):
    first_token_only = True

    def __call__(self, encoder: Encoder, states: Tensor, offsets: Tensor) -> Tensor:
        return states.index_select(0, offsets[:-1])


class PoolerOutput(FirstToken):
    def __call__(self, encoder: Encoder, states: Tensor, offsets: Tensor) -> Tensor:
        assert encoder.pooler is not None
        return encoder.pooler(super().__call__(encoder, states, offsets)[:, None])


class Mean(Pooling):
    """Over all of a sequence's tokens, [CLS] and [SEP] included, as in sentence-transformers."""

    def __call__(self, encoder: Encoder, states: Tensor, offsets: Tensor) -> Tensor:
        # A product with a 0/1 matrix, since on a GPU a scatter's sums have no fixed order.
        tokens = torch.arange(len(states), device=states.device)
        member = (offsets[:-1, None] <= tokens) & (tokens < offsets[1:, None])
        return member.to(states.dtype) @ states / offsets.diff()[:, None].float()


class Max(Pooling):
    def __call__(self, encoder: Encoder, states: Tensor, offsets: Tensor) -> Tensor:
        owners = torch.repeat_interleave(offsets.diff(), output_size=len(states))
        floor = states.new_full((len(offsets) - 1, states.shape[1]), -torch.inf)
        return floor.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax")


POOLINGS: dict[str, Pooling] = {
    "cls": FirstToken(),
    "pooler": PoolerOutput(),
    "mean": Mean(),
    "max": Max(),
}
