"""`FusedAdamW` under torch's own ways of sharding, on two ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from minbert_fast import FallbackWarning, FusedAdamW

pytestmark = pytest.mark.slow


OPTIONS = {"lr": 0.1, "eps": 0.01}  # With a large eps the update depends on the gradient's scale.


def train(model, optimizer, clip=None):
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 5)).square().sum().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def on_a_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    for clip in (None, 0.5):
        plain, sharded = copy.deepcopy(start), copy.deepcopy(start)
        expected = train(plain, torch.optim.AdamW(plain.parameters(), **OPTIONS), clip)
        fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
        optimizer = FusedAdamW(sharded.parameters(), **OPTIONS, max_grad_norm=clip)
        if clip:
            torch.testing.assert_close(train(sharded, optimizer), expected)
            continue
        with pytest.warns(FallbackWarning, match="DTensor"):
            torch.testing.assert_close(train(sharded, optimizer), expected)
        whole = copy.deepcopy(start)
        optimizer = ZeroRedundancyOptimizer(whole.parameters(), FusedAdamW, **OPTIONS)
        torch.testing.assert_close(train(whole, optimizer), expected)
    with pytest.raises(ValueError, match="each shard by its own norm under ZeroRedundancy"):
        ZeroRedundancyOptimizer(start.parameters(), FusedAdamW, max_grad_norm=1.0)
    dist.destroy_process_group()


def test_fsdp2_and_zero_redundancy(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path / "store",), nprocs=2)
