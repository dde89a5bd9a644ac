"""What a rank holds under ZeRO. benchmarks/scale.py measures the peaks that follow."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from minbert_fast.encoder import dense
from minbert_fast.training.loop import Trainer
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.storage import tensor_files
from tests.training.jobs import EXACT
from tests.training.plain import assert_trains_as_plain_pytorch
from tests.training.scenarios import BI_ENCODERS, ZERO


@pytest.mark.parametrize("stage", range(4))
def test_no_second_copy_of_the_weights_is_kept(run, stage):
    with run.but(EXACT | {"zero_optimization": ZERO[stage]}).prepared() as job:
        before = {name: each.clone() for name, each in job.model.state_dict().items()}
        with closing(Trainer(job).start_engine(job.plans[0])) as engine:
            held = {name for name, param in job.model.named_parameters() if param.numel()}
            assert held == {"bert.pooler.dense.weight", "bert.pooler.dense.bias"}  # Not trained.
            in_use = [getattr(x, "ds_tensor", x) for x in engine._trainable.values()]
            storages = {x.untyped_storage().data_ptr() for x in in_use}
            assert {x.untyped_storage().data_ptr() for x in engine.state.weights()} == storages
            engine.hand_back()
        torch.testing.assert_close(job.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("recomputes", [False, True])
def test_stage_3_gathers_one_layer_at_a_time(run, monkeypatch, recomputes):
    real, layers, gathered = dense.of, {}, []

    def look(*_):
        # Not through the attribute, whose reading would gather it.
        gathered.append(
            sum(next(each.expansion.parameters()).numel() > 0 for each in layers.values())
        )

    def watched(layer, x):
        layers[layer.module] = layer
        look()
        if x.requires_grad:
            x.register_hook(look)
        return real(layer, x)

    monkeypatch.setattr(dense, "of", watched)
    # A tiny model would fit in one prefetch.
    settings = {"zero_optimization": ZERO[3] | {"stage3_prefetch_bucket_size": 0}}
    settings |= {"minbert.activation_checkpointing": recomputes}
    run.but(settings | {"minbert.tasks": {"quora": None, "sts": None}}).train()
    assert len(layers) == 2 and max(gathered) == 1


@pytest.mark.parametrize("task", BI_ENCODERS)
def test_stage_3_prefetches_once_it_knows_a_tasks_order(run, task):
    """With several tasks the order keeps changing, and DeepSpeed never relies on it."""
    tasks = dict.fromkeys(BI_ENCODERS) | {task: BI_ENCODERS[task]}
    settings = {"minbert.tasks": tasks, "minbert.max_steps": 10, "minbert.eval_every": 5}
    settings |= {"zero_optimization": ZERO[3], "minbert.keep_best": False}
    assert_trains_as_plain_pytorch(run.but(EXACT | settings).train())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"zero_optimization.overlap_comm": True}, "zero_optimization.overlap_comm"),
        ({"communication_data_type": "fp32"}, "communication_data_type"),
        ({"minbert.optimizer": "torch"}, "minbert.optimizer"),
    ],
)
def test_a_setting_that_the_short_step_does_not_know_gets_deepspeeds_own(
    run, capsys, settings, cause
):
    assert_trains_as_plain_pytorch(run.but(EXACT | settings).train())
    assert f"(with DeepSpeed's own, slower step, for {cause})" in capsys.readouterr().err


def test_a_streamed_file_is_ordinary_safetensors(tmp_path):
    tensors = {
        "odd": torch.randn(3),
        "flag": torch.tensor([True]),
        "count": torch.tensor(7),
        "half": torch.randn(5, 3).bfloat16().T,
    }
    tensor_files.write(path := tmp_path / "x.safetensors", tensors, reversed(tensors.items()))
    for found in (load_file(path), dict(tensor_files.read(path, Ranks(0, 1, torch.device("cpu"))))):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
