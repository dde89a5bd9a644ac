import os
import re

# Workers share the cores. OpenMP's idle threads would spin, and take them from each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings

from tests import needs

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine may lack the trainer's packages, and can still test everything else."""
    report = yield
    optional = "deepspeed|duckdb|filelock|openpyxl|pandas|hjson|pydantic|tensorboard|datasets|peft"
    optional += "|sentence_transformers|matplotlib|psutil|sklearn|scipy"
    optional += "|seqeval|pytrec_eval|torchmetrics"
    pattern = rf"ModuleNotFoundError: .*\b({optional})\b"
    if report.failed and not needs.is_ci() and (absent := re.search(pattern, str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {absent[1]}")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    from minbert_fast.errors import log_once, warn_fallback

    monkeypatch.delenv("MINBERT_BACKEND", raising=False)
    monkeypatch.delenv("MINBERT_CPU_ISA", raising=False)
    warn_fallback.cache_clear()
    log_once.cache_clear()
    torch.manual_seed(0)


@pytest.fixture
def train_command():
    """Runs `minbert-fast train` in this process."""
    from typer.testing import CliRunner

    from minbert_fast.cli import app

    return lambda *flags: CliRunner().invoke(app, ["train", *flags])


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    from tests.models import save_tiny_bert

    return save_tiny_bert(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def tiny_roberta(tmp_path_factory):
    from tests.models import save_tiny_roberta

    return save_tiny_roberta(tmp_path_factory.mktemp("tiny-roberta"))
