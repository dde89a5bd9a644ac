"""A run that started under an earlier default recipe resumes under it."""

import json
import zlib
from dataclasses import replace

import pytest

from tests.models import ROOT
from tests.training.jobs import assert_same_run

pytestmark = pytest.mark.slow


def as_format_2(folder):
    state = json.loads((folder / "state.json").read_bytes())
    del state["default_recipe"], state["progress"]["best_step"]
    del state["progress"]["curve_fingerprint"], state["needs_deepspeed"]
    (folder / "state.json").write_text(json.dumps(state | {"version": 2}))
    checksums = json.loads((folder / "checksums.json").read_bytes())
    checksums["state.json"] = zlib.crc32((folder / "state.json").read_bytes())
    (folder / "checksums.json").write_text(json.dumps(checksums))


@pytest.mark.parametrize("config", [None, "ds.json", "zero2.json"])
def test_a_run_of_the_first_recipe_resumes_twice(run, tmp_path, train_command, config):
    first_recipe = {"epochs": 1, "lr": 5e-5, "warmup": 0.1, "sampling": "annealed"}
    zero = {"stage": 2 if config == "zero2.json" else 1}
    (path := tmp_path / "first.json").write_text(
        json.dumps({"zero_optimization": zero, "minbert": first_recipe})
    )
    saving = {"minbert.checkpoint_every": 2, "minbert.keep_checkpoints": 3}
    unbroken = stopped = replace(run, config=path).but(saving).train()
    for step in (2, 4):
        stopped = stopped.stopped_after(step)
        if step == 2:
            as_format_2(stopped.output / "checkpoints/step-2")
        flags = [flag for flag in stopped.flags if not flag.startswith("--config")]
        if config:
            flags.append(f"--config={ROOT}/configs/{config}")
        result = train_command("--resume", *flags)
        assert result.exit_code == 0, result.stderr
        assert stopped.metrics["train"]["resumed_from"] == step
        assert stopped.metrics["train"]["engine"] == "deepspeed"
        assert_same_run(stopped, unbroken)
