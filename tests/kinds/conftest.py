from pathlib import Path

import pytest
from typer.testing import CliRunner

from minbert_fast import kinds
from minbert_fast.cli import app
from minbert_fast.data.columns import Reading, Wanted
from minbert_fast.data.sources.memory import InMemory
from minbert_fast.kinds.kind import Stated


@pytest.fixture
def learn(tmp_path):
    """Reads a file with that content, or a path, or a table in memory."""

    def read(content, kind=None, name="file.csv", text=None, label=None, classes=()):
        if isinstance(content, str):
            (source := tmp_path / name).write_bytes(content.encode())
        else:
            source = content if isinstance(content, Path) else InMemory("data", content)
        return kinds.learn(source, Wanted().given(text, label), Reading(), kind, Stated(classes))

    return read


@pytest.fixture
def command():
    return lambda *flags: CliRunner().invoke(app, list(map(str, flags)), catch_exceptions=False)


@pytest.fixture
def quickly(tiny_bert, tmp_path, monkeypatch):
    """`train`, for two steps."""
    from minbert_fast import train

    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)

    def run(data, name="run", **options):
        return train(
            data, **{"model": tiny_bert, "max_steps": 2, "output": tmp_path / name} | options
        )

    return run
