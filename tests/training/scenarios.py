"""Jobs that must give plain PyTorch's result at any ZeRO stage, on one rank or on two.

As a script under the launcher it runs them all, since each start of the launcher takes seconds.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from minbert_fast.cli.takeover import share_cores
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.training.ranking import ranking_loss
from minbert_fast.training.ranks import Ranks
from tests.training.jobs import EXACT, Run
from tests.training.overfitting import overfitting

BI_ENCODERS = {
    "sst": {"pooling": "pooler", "hidden_layers": 1, "loss": "ordinal", "loss_weight": 0.5},
    "quora": {"head": "sbert", "ranking_weight": 0.5},
    "sts": {"head": "cosine", "pooling": "max"},
}
FEW_ROWS = {
    task: {"max_train_examples": rows, "max_dev_examples": 3}
    for task, rows in (("sst", 5), ("quora", 9), ("sts", 3))
}
STAGES = [
    {"trainable": ["heads.*"]},
    {"objective": "ranking"},
    {"tasks": ["sst"], "trainable": ["bert.encoder.layer.1.*", "heads.sst.output.bias"]},
]
AT_EVERY_STAGE = {
    "clipped": {},
    "accumulated": {"gradient_accumulation_steps": 2},
    "bi-encoders": {"minbert.tasks": BI_ENCODERS, "minbert.activation_checkpointing": True},
    "few-rows": {"minbert.tasks": FEW_ROWS},
    "stages": {"minbert.stages": STAGES, "minbert.max_steps": 12},
    "proximal": {"minbert.proximal_radius": 0.05},
}
ZERO = [{"stage": stage} for stage in range(3)]
# ZeRO-3 keeps small tensors gathered, and by default all of a tiny model's would count as small.
ZERO.append({"stage": 3, "stage3_param_persistence_threshold": 100})
CPU = {"device": "cpu"}
SCENARIOS = {
    **{
        f"{name}-zero{stage}": settings | {"zero_optimization": ZERO[stage]}
        for name, settings in AT_EVERY_STAGE.items()
        for stage in range(4)
    },
    "cross-encoder-ranking": {"minbert.tasks.quora.ranking_weight": 1},
    "torch-optimizer": {"minbert.optimizer": "torch"},
    "offload": {"zero_optimization": {"stage": 2, "offload_optimizer": CPU}},
    "offload-zero1": {"zero_optimization": {"stage": 1, "offload_optimizer": CPU}},
    "offload-zero3": {
        "zero_optimization": ZERO[3] | {"offload_optimizer": CPU, "offload_param": CPU},
        "gradient_accumulation_steps": 2,
    },
}
# Step 2 is before the third head's first step.
RESUMED = {"minbert.checkpoint_every": 2, "minbert.keep_checkpoints": 3}
MLM = {"minbert.stages": [{"objective": "mlm"}, {}]}


def scenario(name, model, folder):
    return Run(Path(model), Path(folder, name), EXACT | SCENARIOS.get(name, {}))


def with_nan_in_the_last_group(run):
    """Trains one step, in which only the last rank's last parameter group gets a NaN."""
    forward, ranks = MultitaskModel.forward, Ranks.from_environment()
    factor = torch.nan if ranks.rank == ranks.count - 1 else 1

    def poisoned(model, computation):
        # Under ZeRO-3 reading a parameter gathers it, so every rank must.
        model.heads["sst"].output.bias.register_hook(lambda grad: grad * factor)
        return forward(model, computation)

    with patch.object(MultitaskModel, "forward", poisoned):
        settings = {"minbert.max_steps": 1, "minbert.stages": [{"tasks": ["sst"]}]}
        return run.but(settings, run.output.name).train()


def resume_both_ways(run, ranks):
    """From its own checkpoint, and from one that a single rank saved."""
    run.train()
    own = run.but({}, f"{run.output.name}-resumed")
    ranks.on_first(lambda: run.stopped_after(2, own.output.name))
    own.train(resume=True)
    run.but({}, f"{run.output.name}-from-one").train(resume=True)


def main(model, folder):
    share_cores()
    ranks = Ranks.from_environment()
    with patch("minbert_fast.report.page.write_page"), ranks.connected():
        for name in SCENARIOS:
            scenario(name, model, folder).train()
        for stage in range(4):
            base = scenario(f"clipped-zero{stage}", model, folder)
            with_nan_in_the_last_group(base.but({}, f"nan-zero{stage}"))
            base.but(MLM, f"mlm-zero{stage}").train()
            base.but({"bf16.enabled": True}, f"bf16-zero{stage}").train()
            base.but(overfitting(Path(folder)), f"best-zero{stage}").train()
            resume_both_ways(base.but(RESUMED, f"saved-zero{stage}"), ranks)
        with patch.object(Ranks, "backend", "nccl"):  # Gloo then runs a GPU's collectives.
            scenario("reduce-scatter", model, folder).train()
        mine = slice(2 * ranks.rank, 2 * ranks.rank + 2)
        vectors = torch.eye(4, device=ranks.device)[mine].requires_grad_()
        losses = ranking_loss(
            vectors, vectors, torch.arange(8).view(4, 2)[mine].to(ranks.device), 1
        )
        losses.sum().backward()
        torch.save((losses.detach().cpu(), vectors.grad.cpu()), f"{folder}/ranking-{ranks.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[-2:])
