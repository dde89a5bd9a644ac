"""A task whose dev labels are the opposite of its train labels, so dev gets worse as it learns."""

import pytest
import torch

from minbert_fast.report.run_files import read_history, read_predictions


def overfitting(folder):
    """Writes its files, and returns its settings."""
    files = {"train": folder / "mood-train.csv", "dev": folder / "mood-dev.csv"}
    for flipped, path in enumerate(files.values()):
        rows = [f"{('bad', 'good')[row % 2]} film,{(row + flipped) % 2}" for row in range(8)]
        if not path.exists():  # Another rank may be reading it.
            path.write_text("\n".join(["text,label", *rows]))
    return {
        "minbert.tasks.mood": {name: str(path) for name, path in files.items()},
        "minbert.max_steps": 12,
        "minbert.lr": 3e-3,
        "minbert.dropout": 0,
        "minbert.eval_every": 2,
        "minbert.checkpoint_every": 1,
        "minbert.keep_checkpoints": 12,
    }


def assert_keeps_the_best(run):
    curve = read_history(run.output)["dev_curve"]
    assert [point["step"] for point in curve] == [2, 4, 6, 8, 10, 12]
    best = max(curve, key=lambda point: (point["overall"], -point["mood_loss"]))
    assert run.metrics["train"]["model_step"] == best["step"] < 12
    torch.testing.assert_close(run.weights, run.weights_after(best["step"]), rtol=0, atol=0)
    losses = read_predictions(run.output)["mood"].outcome.losses
    assert losses.mean() == pytest.approx(best["mood_loss"])
    assert run.metrics["dev"]["overall"] == best["overall"]
