"""What an encoder makes of ids and positions before its first layer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast import ops
from minbert_fast.encoder import dense
from minbert_fast.families.views import Embeddings, RelativeBias, Rotation
from minbert_fast.ops.dropout import Drawn
from minbert_fast.ops.rows import widened


class _Lookup(NamedTuple):
    ids: Tensor
    table: Tensor
    padding_idx: int | None = None


def embed(
    embeddings: Embeddings,
    ids: Tensor,
    types: Tensor,
    positions: Tensor,
    words: Tensor | None,
    dropout: Drawn,
) -> Tensor:
    """[tokens, hidden]. `words` stands in for the word table."""
    norm = embeddings.norm
    word = _lookup(embeddings.words, ids) if words is None else _Lookup(ids, words)
    lookups = [word]
    for table, own_ids in ((embeddings.types, types), (embeddings.positions, positions)):
        if table is None:
            lookups.append(_Lookup(torch.zeros_like(ids), torch.zeros_like(norm.weight)[None]))
        else:
            lookups.append(_lookup(table, own_ids))
    x = ops.embedding_layer_norm(
        [each.ids for each in lookups],
        [each.table for each in lookups],
        norm.weight,
        torch.zeros_like(norm.weight) if norm.bias is None else norm.bias,
        eps=norm.eps,
        dropout=dropout,
        padding_idx=[each.padding_idx for each in lookups],
    )
    if embeddings.projection is None:
        return x
    return dense.project([embeddings.projection], x).to(x.dtype)


def bias_by_distance(bias: RelativeBias, longest: int) -> Tensor:
    """[heads, 2 * longest - 1], as `ops.attention` takes it."""
    table = bias.table
    buckets = bias.buckets(torch.arange(1 - longest, longest, device=table.weight.device))
    return widened(F.embedding(buckets, table.weight, table.padding_idx).T).contiguous()


def cosines_and_sines(rotation: Rotation, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each [tokens, head size / 2]."""
    angles = positions[:, None].float() * rotation.frequencies.float()
    return angles.cos() * rotation.scale, angles.sin() * rotation.scale


def _lookup(table: nn.Embedding, ids: Tensor) -> _Lookup:
    if not (table.sparse and torch.is_grad_enabled()):
        return _Lookup(ids, table.weight, table.padding_idx)
    # The kernel gets a table of the rows in use, and torch makes their gradient a sparse one.
    used, slots = ids.unique(return_inverse=True)
    return _Lookup(slots, F.embedding(used, table.weight, table.padding_idx, sparse=True))
