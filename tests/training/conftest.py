import pytest


@pytest.fixture
def run(tiny_bert, tmp_path):
    from tests.training.jobs import Run  # This file must load without the trainer's packages.

    return Run(tiny_bert, tmp_path / "run")


@pytest.fixture
def train(tiny_bert, tmp_path):
    from tests.training.own import trainer

    return trainer(tiny_bert, tmp_path)


@pytest.fixture
def command(run, train_command):
    return lambda *flags: train_command(*run.flags, *flags)


@pytest.fixture(autouse=True)
def no_page(request, monkeypatch):
    """Drawing it takes longer than a tiny run."""
    if not request.node.get_closest_marker("draws_page"):
        monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
