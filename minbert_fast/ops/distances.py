"""What the distance from a key to a query does to their score in attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Distances(NamedTuple):
    window: int | None = None  # A query sees the keys that are at most this far away.
    # [heads, an odd span]. A score gains the column that lies (query - key) past the middle one.
    bias: Tensor | None = None

    @property
    def matter(self) -> bool:
        return self.window is not None or self.bias is not None

    def terms(self, queries: Tensor, keys: Tensor) -> Tensor:
        """To add to the scores, in plain PyTorch: [..., heads or 1, queries, keys].

        queries, keys: their places, as [..., count].
        """
        distances = queries[..., :, None] - keys[..., None, :]
        if self.bias is None:
            terms = torch.zeros_like(distances, dtype=torch.float32).unsqueeze(-3)
        else:
            middle = self.bias.shape[1] // 2
            # Only places that fill up a grid can lie further apart.
            columns = distances.clamp(-middle, middle) + middle
            terms = F.embedding(columns, self.bias.T).movedim(-1, -3)
        if self.window is None:
            return terms
        return terms.masked_fill(distances.abs().unsqueeze(-3) > self.window, -torch.inf)
