"""`FusedAdam` against the update that Apex documents, worked in float64."""

import copy

import pytest
import torch
from torch import nn

from minbert_fast import FusedAdam
from tests.backends import TARGETS

LR, BETAS, EPS, DECAY = 0.1, (0.8, 0.9), 1e-3, 0.3


def apex_step(weight, mean, square, grad, step, corrects, decouples):
    grad = grad if decouples else grad + DECAY * weight
    mean.lerp_(grad, 1 - BETAS[0])
    square.lerp_(grad**2, 1 - BETAS[1])
    first, second = (1 - beta**step if corrects else 1 for beta in BETAS)
    weight -= LR * (mean / first / ((square / second).sqrt() + EPS) + decouples * DECAY * weight)


@pytest.mark.parametrize("decouples", [True, False])
@pytest.mark.parametrize("corrects", [True, False])
@pytest.mark.parametrize("target", [each.param() for each in TARGETS if not each.interpreted])
def test_each_mode(target, corrects, decouples, monkeypatch):
    param = nn.Parameter(target.force(monkeypatch).randn(100))
    optimizer = FusedAdam([param], LR, corrects, BETAS, EPS, decouples, DECAY)
    exact = [
        param.detach().double(),
        *torch.zeros(2, 100, dtype=torch.float64, device=param.device),
    ]
    for step in range(1, 4):
        param.grad = torch.randn_like(param)
        apex_step(*exact, param.grad.double(), step, corrects, decouples)
        grad = param.grad.clone()
        optimizer.step()
        assert torch.equal(param.grad, grad) and optimizer.param_groups[0]["step"] == step
    torch.testing.assert_close(optimizer.state[param].get("master", param), exact[0].float())


def test_apexs_defaults_have_no_decay():
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.zeros(3)
    FusedAdam([param], master_weights=True).step()
    assert param.tolist() == [1, 1, 1]


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad_even_in_a_copy(set_grad_none):
    optimizer = copy.deepcopy(FusedAdam([nn.Parameter(torch.ones(3))], set_grad_none=set_grad_none))
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones(3)
    optimizer.zero_grad()
    assert param.grad is None if set_grad_none else not param.grad.any()


def test_it_goes_on_from_apexs_state_dict():
    param, mean, square = nn.Parameter(torch.randn(9)), torch.randn(9), torch.rand(9)
    group = {"lr": LR, "bias_correction": True, "betas": BETAS, "eps": EPS, "weight_decay": DECAY}
    (optimizer := FusedAdam([param])).load_state_dict(
        {
            "state": {0: {"exp_avg": mean, "exp_avg_sq": square}},
            "param_groups": [group | {"step": 4, "params": [0]}],
        }
    )
    param.grad = torch.randn(9)
    exact = [each.detach().double() for each in (param, mean, square)]
    apex_step(*exact, param.grad.double(), 5, True, True)
    optimizer.step()
    torch.testing.assert_close(param.detach(), exact[0].float())


def test_capturable_is_refused():
    with pytest.raises(ValueError, match="FusedAdam does not support capturable"):
        FusedAdam([nn.Parameter(torch.ones(3))], capturable=True)


def test_a_group_counts_the_steps_that_it_sits_out():
    busy, idle = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = FusedAdam(
        [{"params": [busy]}, {"params": [idle]}], LR, True, BETAS, EPS, True, DECAY
    )
    for step in range(51):
        busy.grad, idle.grad = torch.ones(3), torch.ones(3) if step == 50 else None
        optimizer.step(closure=None, grads=None, scale=None, grad_scaler=None)
    exact = torch.ones(3).double(), *torch.zeros(2, 3).double()
    apex_step(*exact, torch.ones(3).double(), 51, True, True)
    assert optimizer.param_groups[1]["step"] == 51
    torch.testing.assert_close(idle.detach(), exact[0].float())
    with pytest.raises(RuntimeError, match="must be None"):
        optimizer.step(scale=2.0)


def test_a_step_hook_runs_once():
    calls, optimizer = [], FusedAdam([nn.Parameter(torch.ones(3))])
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]
