"""Runs the cases of `minbert-fast bench` under pytest-benchmark."""

from pathlib import Path
from typing import Any

import pytest

from minbert_fast.bench.case import Setup
from minbert_fast.bench.results import Results
from minbert_fast.bench.suite import choose_cases

_RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--size", choices=("tiny", "quick", "full"), default="quick")
    parser.addoption("--output", type=Path, help="for bench.json and bench.png")


def pytest_configure(config: pytest.Config) -> None:
    setup = Setup.on_this_machine(config.getoption("size"))
    config.stash[_RESULTS] = Results(setup, config.getoption("output"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = choose_cases(metafunc.config.stash[_RESULTS])
    duels = [pytest.param(x, peer, id=f"{x}; {peer}") for x in cases for peer in x.peers]
    metafunc.parametrize(("case", "peer"), duels)


@pytest.fixture
def results(pytestconfig: pytest.Config) -> Results:
    return pytestconfig.stash[_RESULTS]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (results := config.stash[_RESULTS]).duels:
        results.save()
        results.draw()
        terminalreporter.write_line(f"{results.tables()}\nWrote {results.folder}")
