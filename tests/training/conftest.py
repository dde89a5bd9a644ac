import pytest


@pytest.fixture
def run(tiny_bert, tmp_path):
    from tests.training.jobs import Run  # This file must load without the trainer's packages.

    return Run(tiny_bert, tmp_path / "run")


@pytest.fixture
def command(run, monkeypatch):
    from typer.testing import CliRunner

    from minbert_fast.cli import app

    # The other tests in this process share its group of one rank.
    monkeypatch.setattr("torch.distributed.destroy_process_group", lambda: None)
    return lambda *flags: CliRunner().invoke(app, ["train", *run.flags, *flags])


@pytest.fixture(autouse=True)
def no_page(request, monkeypatch):
    """Drawing it takes longer than a tiny run."""
    if not request.node.get_closest_marker("draws_page"):
        monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
