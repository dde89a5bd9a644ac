"""The plain engine on a GPU, with none of the packages that settings need."""

import numpy as np
import pytest
import torch

from minbert_fast.bench import check, engine
from minbert_fast.bench.case import Setup
from tests.models import tiny_config

CARD = torch.device("cuda", 0)


def weights(steps):
    return torch.nn.utils.parameters_to_vector(steps.model.parameters()).detach().cpu()


def test_the_check_of_steps_passes(on_gpu, monkeypatch):
    # Triton's interpreter has no bf16.
    monkeypatch.setattr(Setup, "on_this_machine", lambda size: Setup(size, CARD, torch.float32))
    with on_gpu():
        verdicts = list(check.check_steps("tiny"))
    assert [each.line for each in verdicts if not each.passed] == [] and len(verdicts) == 4


def test_the_check_of_steps_finds_a_wrong_clip(monkeypatch):
    monkeypatch.setattr("minbert_fast.optim.kernels.clip_scale", lambda norm, limit: norm / norm)
    assert not any(each.passed for each in check.check_steps("tiny"))


def test_each_replay_draws_the_dropout_of_its_step(on_gpu):
    with on_gpu():
        config, outcomes = tiny_config(num_hidden_layers=1, num_attention_heads=1), []
        for seeds in ((1, 2), (1, 2), (1, 3)):
            steps = engine.Steps(config, np.array([[3, 9]]), CARD, engine.plain("fp32"), True)
            for seed in seeds:
                steps._stepper(steps.engine, seed, steps._source, np.arange(2), 1e-3)
            outcomes.append(weights(steps))
    assert torch.equal(*outcomes[:2]) and not torch.equal(*outcomes[1:])


@pytest.mark.parametrize("replays", [False, True])
def test_an_overflow_moves_nothing_and_halves_the_scale(on_gpu, replays):
    with on_gpu():
        steps = engine.Steps(tiny_config(), np.array([[3, 9]]), CARD, engine.plain("fp16"), replays)
        steps()
        before, counters = weights(steps), steps.engine.counters()
        steps.engine.set_counters(counters | {"loss_scale": {"cur_scale": 2.0**30}})
        steps()
        after = steps.engine.counters()
        assert torch.equal(weights(steps), before)
    assert after["optimizer_steps"] == counters["optimizer_steps"]
    assert (set(after["optimizer_steps"]), after["loss_scale"]["cur_scale"]) == ({1}, 2.0**29)


@pytest.mark.gpu
def test_a_real_card_takes_the_launches_that_were_counted():
    setup = Setup.on_this_machine("quick")
    if setup.dtype != torch.bfloat16:
        pytest.skip("the limit is for cards with our attention")
    steps = engine.Steps(setup.model_config(), np.full((1, 32), 25), CARD, engine.plain("bf16"))
    steps()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        steps()
        torch.cuda.synchronize()
    on_card = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    assert 300 < len(on_card) <= 400
