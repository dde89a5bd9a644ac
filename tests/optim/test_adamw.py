import copy
import io

import pytest
import torch
from torch import nn

from minbert_fast import FusedAdamW
from minbert_fast.errors import FallbackWarning
from minbert_fast.optim import kernels
from tests.backends import BF16, FP32, TARGETS

# Around a vector's width and a chunk's size, and more tensors than one CUDA launch holds.
SHAPES = [(), (0,), (1,), (15,), (16,), (17,), (8191,), (8193,), (130, 129), *[(3,)] * 40]


@pytest.fixture(params=[each.param() for each in TARGETS if not each.interpreted])
def target(request, monkeypatch):
    return request.param.force(monkeypatch)


def twins(target, shapes=SHAPES):
    """The same values, as the target's parameters and as float64 ones."""
    ours = [nn.Parameter(target.randn(*shape)) for shape in shapes]
    return ours, [nn.Parameter(param.detach().double()) for param in ours]


def give_gradients(ours, exact):
    for param, twin in zip(ours, exact, strict=True):
        param.grad = torch.randn_like(param)
        twin.grad = param.grad.double()


def assert_same_weights(optimizer, ours, exact):
    for param, twin in zip(ours, exact, strict=True):
        master = optimizer.state[param].get("master", param)
        torch.testing.assert_close(master, twin.float())
        assert torch.equal(param, master.to(param.dtype))


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True, "betas": (0.5, 0.6)}, {"maximize": True, "eps": 0.1, "weight_decay": 1}],
    ids=["defaults", "amsgrad", "maximize"],
)
def test_matches_torch(target, options):
    ours, exact = twins(target)
    fused, stock = FusedAdamW(ours, 0.01, **options), torch.optim.AdamW(exact, 0.01, **options)
    for _ in range(8):
        give_gradients(ours, exact)
        fused.step()
        stock.step()
    assert_same_weights(fused, ours, exact)


def test_clips_by_the_norm_over_all_groups(target):
    def groups(params):
        return [{"params": params[:7]}, {"params": params[7:], "lr": 0.3}]

    ours, exact = twins(target)
    # With a large eps the update depends on the gradient's scale.
    fused = FusedAdamW(groups(ours), 0.1, eps=0.01, max_grad_norm=2.0)
    stock = torch.optim.AdamW(groups(exact), 0.1, eps=0.01)
    for _ in range(3):
        give_gradients(ours, exact)
        assert nn.utils.clip_grad_norm_(exact, 2.0) > 100
        fused.step()
        stock.step()
    assert_same_weights(fused, ours, exact)


def test_grad_scale_comes_before_the_clip(target):
    ours, exact = twins(target, [(100,)])
    fused = FusedAdamW(ours, 0.1, eps=0.01, max_grad_norm=1.0)
    stock = torch.optim.AdamW(exact, 0.1, eps=0.01)
    for scale in (0.01, 0.5):
        give_gradients(ours, exact)
        exact[0].grad *= scale
        nn.utils.clip_grad_norm_(exact, 1.0)
        fused.step(grad_scale=scale)
        stock.step()
    assert_same_weights(fused, ours, exact)


def test_each_parameter_counts_its_own_steps(target):
    ours, exact = twins(target, [(5,), (5,)])
    fused, stock = FusedAdamW(ours, 0.1), torch.optim.AdamW(exact, 0.1)
    for step in range(5):
        give_gradients(ours, exact)
        if step < 3:
            ours[1].grad = exact[1].grad = None
        fused.step()
        stock.step()
    assert [fused.state[param]["step"] for param in ours] == [5, 2]
    assert_same_weights(fused, ours, exact)


def test_small_updates_add_up_in_a_bf16_weight(target):
    weight = nn.Parameter(torch.ones(3, dtype=BF16, device=target.device))
    optimizer = FusedAdamW([weight], lr=2e-5, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for _ in range(1000):
        optimizer.step()
    assert weight.tolist() == [0.98046875] * 3


def test_a_weight_set_from_outside_replaces_its_master(target):
    (weight,), _ = twins(target, [(20,)])
    optimizer = FusedAdamW([weight], lr=1e-3, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.data.fill_(8)
    optimizer.step()
    master = optimizer.state[weight].get("master", weight)
    assert master.tolist() == pytest.approx([7.999] * 20)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_state_round_trips_exactly(target):
    def step(params, optimizer, seed):
        torch.manual_seed(seed)
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()

    first, _ = twins(target)
    unbroken = FusedAdamW(first, 1e-4, amsgrad=True, max_grad_norm=1.0)
    step(first, unbroken, 1)
    file, second = io.BytesIO(), copy.deepcopy(first)
    torch.save(unbroken.state_dict(), file)
    resumed = FusedAdamW(second)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    step(first, unbroken, 2)
    step(second, resumed, 2)
    states = resumed.state_dict()["state"], unbroken.state_dict()["state"]
    torch.testing.assert_close((second, states[0]), (first, states[1]), rtol=0, atol=0)


def test_goes_on_from_torchs_state():
    stock_weight = nn.Parameter(torch.randn(50))
    stock = torch.optim.AdamW([stock_weight], 0.1)
    stock_weight.grad = torch.randn(50)
    stock.step()
    weight = nn.Parameter(stock_weight.detach().clone())
    fused = FusedAdamW([weight])
    fused.load_state_dict(stock.state_dict())
    weight.grad = stock_weight.grad = torch.randn(50)
    fused.step()
    stock.step()
    torch.testing.assert_close(weight, stock_weight)


def test_takes_a_transposed_or_stride_0_gradient(target):
    ours, exact = twins(target, [(6, 9), (6, 9)])
    fused, stock = FusedAdamW(ours, 0.1, eps=1), torch.optim.AdamW(exact, 0.1, eps=1)
    ours[0].grad, ours[1].grad = target.randn(9, 6).T, target.randn(1).expand(6, 9)
    for param, twin in zip(ours, exact, strict=True):
        twin.grad = param.grad.double()
    fused.step()
    stock.step()
    assert_same_weights(fused, ours, exact)


@pytest.mark.parametrize(
    "values", [torch.ones(4, 3).T, torch.ones(3).double()], ids=["strided", "float64"]
)
def test_says_when_it_uses_torchs_kernel(values):
    weight = nn.Parameter(values.clone())
    weight.grad = torch.ones_like(weight)
    with pytest.warns(FallbackWarning, match="torch's AdamW"):
        FusedAdamW([weight], lr=0.5, weight_decay=0).step()
    torch.testing.assert_close(weight.detach(), values / 2)


def test_autograd_notices_the_write():
    weight = nn.Parameter(torch.ones(3))
    weight.grad, loss = torch.ones(3), weight.square().sum()
    FusedAdamW([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sum_of_squares(target):
    ours, exact = twins(target)
    expected = sum(twin.detach().square().sum() for twin in exact)
    # Thousands of terms are added in fp32. torch's own norm is off by 2.5e-6 on these.
    total = kernels.sum_of_squares(param.detach() for param in ours)
    assert total.item() == pytest.approx(expected.item(), rel=1e-5)


def test_refuses_to_clip_a_shard_by_its_own_norm():
    optimizer = FusedAdamW([nn.Parameter(torch.ones(4))], max_grad_norm=1.0)
    shard = nn.Parameter(torch.ones(2))
    shard.grad, optimizer.param_groups[0]["params"] = torch.ones(2), [shard]
    with pytest.raises(RuntimeError, match="gradient_clipping"):
        optimizer.step()


def test_refuses_state_of_another_shape():
    weight = nn.Parameter(torch.ones(4, dtype=FP32))
    optimizer, weight.grad = FusedAdamW([weight]), torch.ones(4)
    optimizer.step()
    optimizer.state[weight]["exp_avg"] = torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"its exp_avg is \[2\]"):
        optimizer.step()


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"betas": (0.9, 1)}, {"max_grad_norm": 0}, {"capturable": True}]
)
def test_names_a_bad_argument(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        FusedAdamW([nn.Parameter(torch.ones(1))], **option)


def test_it_is_an_adamw_that_leaves_other_state_alone():
    weight = nn.Parameter(torch.ones(4))
    optimizer, weight.grad = FusedAdamW([weight]), torch.ones(4)
    optimizer.state[weight].update(note=7, history=torch.arange(9.0))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    state = optimizer.state[weight]
    assert (state["note"], state["history"].tolist(), state["step"]) == (7, [*range(9)], 2)
    assert isinstance(optimizer, torch.optim.AdamW)


def test_what_load_hooks_return_and_set_is_kept():
    params = [nn.Parameter(torch.ones(3, dtype=BF16)) for _ in range(2)]
    for index, param in enumerate(params):
        param.grad = torch.full_like(param, index + 1)
    (first := FusedAdamW(params)).step()
    second, saved = FusedAdamW(params), first.state_dict()
    swapped = {0: saved["state"][1], 1: saved["state"][0]}
    second.register_load_state_dict_pre_hook(lambda _, loaded: loaded | {"state": swapped})
    second.register_load_state_dict_post_hook(lambda x: x.state[params[1]]["exp_avg"].zero_())
    second.load_state_dict(saved)
    torch.testing.assert_close(second.state[params[0]], swapped[0], rtol=0, atol=0)
    assert not second.state[params[1]]["exp_avg"].any()
