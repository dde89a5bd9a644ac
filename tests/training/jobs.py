"""Runs small jobs, in this process or under the real launcher, and reads what they wrote."""

import gc
import json
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from minbert_fast.inference.loading import load_model
from minbert_fast.report import run_files
from minbert_fast.settings.default_recipe import RECIPES
from minbert_fast.settings.loading import load_config
from minbert_fast.training.job import prepared
from minbert_fast.training.loop import Trainer
from minbert_fast.training.ranks import Ranks
from tests.models import ROOT

SMALL = {"train_batch_size": 8, "minbert.max_steps": 6, "minbert.checkpoint_every": 0}
_FIXED = {f"minbert.{key}": value for key, value in (RECIPES[2] | {"recipe": "fixed"}).items()}
# For comparing updates. Adam ignores a gradient's scale unless eps is large, and would hide a
# wrong clip or average.
EXACT = {
    "bf16.enabled": False,
    "gradient_clipping": 0.5,
    "minbert.dropout": 0,
    "minbert.lr": 1e-2,
    "minbert.eps": 1e-3,
    "minbert.layer_lr_decay": 0.8,
    "minbert.weight_decay": 0.1,
    "minbert.sampling": "round-robin",
}


@dataclass(frozen=True)
class Run:
    model: Path
    output: Path
    settings: dict = field(default_factory=dict)
    config: Path | None = ROOT / "configs" / "ds.json"
    is_fixed: bool = False  # Without a config, whether it still takes ds.json's recipe.

    def but(self, settings, name="other"):
        return replace(self, output=self.output.with_name(name), settings=self.settings | settings)

    def stopped_after(self, step, name=None):
        """What is left of this finished run, had it been killed during its next save."""
        run, kept = self.but({}, name or f"stopped-{step}"), f"checkpoints/step-{step}"
        shutil.copytree(self.output / kept, run.output / kept)
        (run.output / "checkpoints/partial").mkdir()
        (run.output / "checkpoints/partial/state.json").write_text("{")
        return run

    @property
    def assignments(self):
        settings = (_FIXED if self.is_fixed else {}) | SMALL | self.settings
        return [f"{key}={json.dumps(value)}" for key, value in settings.items()]

    @property
    def flags(self):
        named = {"config": self.config, "model": self.model, "output": self.output}
        return [
            *(f"--{name}={value}" for name, value in named.items() if value),
            *(f"--set={each}" for each in self.assignments),
        ]

    def prepare(self, resume=False):
        with self.prepared(resume) as job:
            return job

    def prepared(self, resume=False):
        ranks = Ranks.from_environment()
        config = load_config(self.config, self.assignments, {"model": str(self.model)}, ranks.count)
        return prepared(config, self.output, resume, ranks)

    def train(self, resume=False):
        # Or each engine's collection would walk every imported module, which outlasts a tiny run.
        gc.freeze()
        with self.prepared(resume) as job:
            Trainer(job).run()
        return self

    @property
    def weights(self):
        return dict(load_model(self.output / "model").model.state_dict())

    def weights_after(self, step):
        return load_file(self.output / f"checkpoints/step-{step}/weights.safetensors")

    @property
    def metrics(self):
        return run_files.read_metrics(self.output)

    def logged(self, key):
        return [step[key] for step in run_files.read_history(self.output)["steps"]]


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and cause in line


def assert_same_run(resumed, unbroken):
    for key in ("task", "tokens", "lr", "loss"):
        assert resumed.logged(key) == unbroken.logged(key)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.metrics["dev"] == unbroken.metrics["dev"]


def launch(ranks, *arguments):
    command = launch_command(ranks, *arguments)
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def launch_command(ranks, *arguments):
    """The real `deepspeed` command, on CPUs where there are too few GPUs."""
    on_cpus = ["env", "DS_ACCELERATOR=cpu"] if torch.cuda.device_count() < ranks else []
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--master_port={free_port()}"]
    return [*on_cpus, *launcher, f"--num_accelerators={ranks}", *arguments]
