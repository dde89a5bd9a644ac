"""AdamW's Triton twin, which a GPU gets where no nvcc built the CUDA kernel."""

import pytest
import torch

from minbert_fast import FusedAdamW
from minbert_fast.ops import backend
from tests.backends import FP16, FP32, Target
from tests.optim.test_adamw import assert_same_weights, give_gradients, twins

SHAPES = [(), (0,), (1,), (0,), (1025,), (8191,), (8193,), (130, 129), (3,), (0,)]


@pytest.mark.parametrize("dtype", [FP32, FP16])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "betas": (0.5, 0.6)}, {"maximize": True, "weight_decay": 1}]
)
def test_it_matches_torch_with_groups_and_a_clip(on_gpu, monkeypatch, dtype, options):
    def groups(params):
        return [{"params": params[:6]}, {"params": params[6:], "lr": 0.03, **options}]

    monkeypatch.setenv("MINBERT_BACKEND", "triton")
    with on_gpu():
        ours, exact = twins(Target("triton", dtype, "cuda"), SHAPES)
        fused = FusedAdamW(groups(ours), 0.01, eps=0.1, max_grad_norm=50.0)
        stock = torch.optim.AdamW(groups(exact), 0.01, eps=0.1, foreach=False)
        for _ in range(3):
            give_gradients(ours, exact)
            fused.step()
            torch.nn.utils.clip_grad_norm_(exact, 50.0)
            stock.step()
        assert_same_weights(fused, ours, exact)


def test_a_weight_that_was_set_replaces_its_master(on_gpu, monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", "triton")
    with on_gpu():
        param = torch.nn.Parameter(torch.ones(5, dtype=FP16, device="cuda"))
        optimizer, param.grad = FusedAdamW([param], lr=0), torch.ones_like(param)
        optimizer.step()
        param.data.fill_(3)
        optimizer.step()
        assert param.tolist() == optimizer.state[param]["master"].tolist() == [3] * 5


@pytest.mark.slow
@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
def test_without_the_cuda_library_a_step_is_one_launch_of_ours(pretend):
    with pretend().installed() as card:
        assert backend.choose_optimizer(torch.device("cuda", 0), FP32).name == "triton"
        ours, exact = twins(Target("triton", FP32, "cuda"), [(3,)] * 50)
        give_gradients(ours, exact)
        (optimizer := FusedAdamW(ours)).step()
        card.reset_counts()
        optimizer.step()
    assert card.launches == {"copy to the card": 2, "adamw._step": 1} and not card.waits
