"""One vector for each sequence of a packed batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.families.views import AnyEncoder


class Pooling:
    def __call__(self, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        """states: [tokens, hidden]. offsets: [sequences + 1], from 0. Returns [sequences, hidden].

        Any tokens after the last offset belong to no sequence.
        """
        raise NotImplementedError

    def padded(self, encoder: AnyEncoder, states: Tensor, is_real: Tensor) -> Tensor:
        """For an ONNX graph. states: [batch, length, hidden], padded on the right."""
        raise NotImplementedError


class FirstToken(Pooling):
    """The last layer can skip the other tokens."""

    def __call__(self, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        return self.of_first_tokens(encoder, states.index_select(0, offsets[:-1]))

    def padded(self, encoder: AnyEncoder, states: Tensor, is_real: Tensor) -> Tensor:
        return self.of_first_tokens(encoder, states[:, 0])

    def of_first_tokens(self, encoder: AnyEncoder, firsts: Tensor) -> Tensor:
        return firsts


class PoolerOutput(FirstToken):
    def of_first_tokens(self, encoder: AnyEncoder, firsts: Tensor) -> Tensor:
        assert encoder.pooler is not None
        return encoder.pooler(firsts[:, None])


def membership(starts: Tensor, ends: Tensor, tokens: int) -> Tensor:
    """[sequences, tokens]"""
    numbers = torch.arange(tokens, device=starts.device)
    return (starts[:, None] <= numbers) & (numbers < ends[:, None])


def weighted_sums(states: Tensor, weights: Tensor) -> Tensor:
    """Over each row of a padded batch."""
    return (states * weights[:, :, None].to(states.dtype)).sum(1)


class Mean(Pooling):
    """Over all of a sequence's tokens, [CLS] and [SEP] included, as in sentence-transformers."""

    def __call__(self, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        if states.is_cpu and states.dtype == torch.float32 and not torch.is_grad_enabled():
            tokens = torch.arange(offsets.tolist()[-1])
            return F.embedding_bag(tokens, states, offsets, include_last_offset=True)
        # A product with a 0/1 matrix, since on a GPU a scatter's sums have no fixed order.
        member = membership(offsets[:-1], offsets[1:], len(states))
        return member.to(states.dtype) @ states / offsets.diff()[:, None].float()

    def padded(self, encoder: AnyEncoder, states: Tensor, is_real: Tensor) -> Tensor:
        return weighted_sums(states, is_real) / is_real.sum(1, keepdim=True)


class Max(Pooling):
    def __call__(self, encoder: AnyEncoder, states: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.arange(len(states), device=states.device)
        owners = torch.bucketize(tokens, offsets[1:], right=True)
        floor = states.new_full((len(offsets), states.shape[1]), -torch.inf)
        return floor.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax")[:-1]

    def padded(self, encoder: AnyEncoder, states: Tensor, is_real: Tensor) -> Tensor:
        return states.masked_fill(~is_real[:, :, None], -torch.inf).amax(1)


POOLINGS: dict[str, Pooling] = {
    "cls": FirstToken(),
    "pooler": PoolerOutput(),
    "mean": Mean(),
    "max": Max(),
}
# The pooling and the layers of a sentence-transformers model, which only that model has.
SENTENCE = "sentence"
