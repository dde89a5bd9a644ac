"""Sparse gradients and zero moments save work, and change no bit of AdamW's result."""

import copy

import pytest
import torch
from torch import nn

from minbert_fast import FusedAdam, FusedAdamW
from tests.backends import TARGETS

# Each step's ids. Some repeat, some come once and then move by momentum, and most never come.
STEPS = [[0, 5, 5, 299], [5, 17], [], [140, 0]]


@pytest.fixture(params=[each.param() for each in TARGETS if not each.interpreted])
def target(request, monkeypatch):
    return request.param.force(monkeypatch)


def tables(target, width):
    dense = nn.Embedding(300, width).to(target.device, target.dtype)
    sparse = copy.deepcopy(dense)
    sparse.sparse = True
    return dense, sparse


def step(table, optimizer, ids, **options):
    rows = table(torch.tensor(ids, dtype=torch.long, device=table.weight.device))
    # Small integers, whose sums and squares do not depend on their order.
    rows.backward((torch.arange(rows.numel()) % 7 - 3).view(rows.shape).to(rows))
    optimizer.step(**options)
    optimizer.zero_grad()


def assert_same(*optimizers):
    outcomes = [(each.param_groups[0]["params"], each.state_dict()["state"]) for each in optimizers]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1.0}, {"amsgrad": True, "weight_decay": 0}, {"eps": 0}], ids=str
)
def test_a_sparse_gradient_gives_the_dense_ones_result(target, options, width):
    both = [(x, FusedAdamW(x.parameters(), 0.1, **options)) for x in tables(target, width)]
    for ids in STEPS:
        for table, optimizer in both:
            step(table, optimizer, ids)
        assert_same(*(optimizer for _, optimizer in both))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("eps", "grad_scale"), [(1e-8, 1.0), (0, 1.0), (1e-8, torch.inf)], ids=["usual", "0 / 0", "inf"]
)
def test_rows_that_never_get_a_gradient_move_as_in_torch(is_sparse, eps, grad_scale):
    stock = nn.Embedding(300, 200)
    (ours := copy.deepcopy(stock)).sparse = is_sparse
    stock.weight.register_hook(lambda grad: grad * grad_scale)
    fused, plain = (
        kind(x.parameters(), 0.1, eps=eps)
        for kind, x in ((FusedAdamW, ours), (torch.optim.AdamW, stock))
    )
    for ids in STEPS:
        step(ours, fused, ids, grad_scale=grad_scale)
        step(stock, plain, ids)
    torch.testing.assert_close(ours.weight, stock.weight, equal_nan=True)
    torch.testing.assert_close(
        ours.weight[20:99], stock.weight[20:99], rtol=0, atol=0, equal_nan=True
    )


def set_in_place(table, optimizer):
    optimizer.state[table.weight]["exp_avg"][77] = 1


def replaced(table, optimizer):
    optimizer.state[table.weight]["exp_avg_sq"] = torch.ones_like(table.weight)


def reloaded(table, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] += 1
    optimizer.load_state_dict(saved)


def stepped_densely(table, optimizer):
    table.weight.grad = torch.ones_like(table.weight)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("change", [set_in_place, replaced, reloaded, stepped_densely])
def test_a_row_is_no_longer_idle_once_its_moments_change(change):
    both = [(x, FusedAdamW(x.parameters(), 0.1)) for x in tables(TARGETS[0], 16)]
    for table, optimizer in both:
        step(table, optimizer, [1])
        change(table, optimizer)
        step(table, optimizer, [2])
    assert_same(*(optimizer for _, optimizer in both))


def test_apexs_penalty_reaches_every_row():
    options = {"lr": 0.1, "weight_decay": 0.1, "adam_w_mode": False}
    both = [(x, FusedAdam(x.parameters(), **options)) for x in tables(TARGETS[0], 16)]
    for table, optimizer in both:
        step(table, optimizer, [1, 1])
    assert_same(*(optimizer for _, optimizer in both))


def test_a_gradient_that_is_sparse_in_both_axes():
    optimizers = [FusedAdamW([nn.Parameter(torch.ones(4, 4))], max_grad_norm=1) for _ in range(2)]
    for optimizer, grad in zip(optimizers, (torch.eye(4), torch.eye(4).to_sparse()), strict=True):
        optimizer.param_groups[0]["params"][0].grad = grad
        optimizer.step()
    assert_same(*optimizers)
