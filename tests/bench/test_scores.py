"""benchmarks/scores.py, on a tiny run of configs/roberta.json."""

import csv
import runpy

import numpy as np
import pytest
import torch

from minbert_fast import Predictor
from minbert_fast.inference.loading import load_model
from minbert_fast.report.run_files import read_predictions
from tests.models import ROOT
from tests.training.jobs import Run

pytestmark = pytest.mark.slow

SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "scores.py"))


@pytest.fixture
def run(tiny_roberta, tmp_path, monkeypatch):
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    # In fp32 on every processor, as the run's own predictions are compared with Predictor's.
    settings = {"bf16.enabled": False, "minbert.eval_every": 3, "minbert.checkpoint_every": 3}
    return Run(tiny_roberta, tmp_path / "run", settings, ROOT / "configs/roberta.json").train()


def printed(command, run, capsys):
    capsys.readouterr()
    SCRIPT[command](run.output)
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_the_curve_has_the_runs_points(run, capsys):
    points = {int(row["Step"]): float(row["Overall"]) for row in printed("curve", run, capsys)}
    assert list(points) == [3, 6]
    kept = points[run.metrics["train"]["model_step"]]
    assert kept == pytest.approx(run.metrics["dev"]["overall"], abs=5e-4)


def test_the_variants_are_what_their_names_say(run, tmp_path, capsys):
    both, mean = printed("variants", run, capsys)
    assert both["SST"] == "" and mean["Gain from"] == "The mean of the last 2 checkpoints"

    model, dev = Predictor(run.output / "model"), read_predictions(run.output)["sts"]
    orders = [model.predict([pair[::way] for pair in dev.texts], "sts") for way in (1, -1)]
    found = SCRIPT["_in_both_orders"](model, dev).predictions
    np.testing.assert_allclose(found, np.mean(orders, 0), atol=1e-5)

    SCRIPT["_write_mean"](run.output / "model", [*run.output.glob("checkpoints/*")], tmp_path / "m")
    first, second = run.weights_after(3), run.weights_after(6)
    for name, weight in load_model(tmp_path / "m").model.state_dict().items():
        torch.testing.assert_close(weight, (first[name] + second[name]) / 2)
