"""benchmarks/reports.py, on a tiny model and the bundled sample."""

import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from minbert_fast.report.run_files import read_metrics
from tests.models import ROOT, SAMPLE

pytestmark = pytest.mark.slow


main = runpy.run_path(ROOT / "benchmarks" / "reports.py")["main"]


def test_every_system_trains_once_within_one_budget(
    tiny_bert, train_command, tmp_path, monkeypatch, capsys
):
    commands = []

    def in_this_process(command, **options):
        """Fifteen starts of Python would take minutes."""
        commands.append(command)
        result = train_command(*command[command.index("train") + 1 :])
        assert result.exit_code == 0, (shlex.join(command), result.stderr)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setitem(main.__globals__, "subprocess", SimpleNamespace(run=in_this_process))
    # The trainer listens for signals, which only the main thread can.
    monkeypatch.setattr(ThreadPoolExecutor, "map", staticmethod(map))
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    budget = {"model": str(tiny_bert), "layers": 1, "tokens": 2000}
    main(SAMPLE, tmp_path, **budget)
    printed = capsys.readouterr().out
    scores, claims = (table.splitlines()[2:] for table in printed.split("\n\n"))
    assert len(commands) == len(scores) == 15
    for row in scores:
        name, tokens, _, overall, *_ = row.strip("| ").split(" | ")
        results = read_metrics(tmp_path / name)
        assert tokens == f"{results['train']['tokens']:,}" and results["train"]["tokens"] <= 2000
        assert overall.startswith(f"{results['dev']['overall']:.3f} (")
    assert "| 0.548 / 0.894 / 0.776 | 0.777 |" in printed
    assert "| pavel-mixed-ordinal over pavel-mixed | sst | +0.027 |" in "".join(claims)
    assert ",.548 / .894 / .776,.777\n" in (tmp_path / "scores.csv").read_text()
    assert len((tmp_path / "claims.csv").read_text().splitlines()) == 1 + len(claims)

    main(SAMPLE, tmp_path, **budget)
    assert len(commands) == 15 and capsys.readouterr().out == printed
    main(SAMPLE, tmp_path, **budget, only=["wu-three-*"])
    scores, claims = (table.splitlines()[2:] for table in capsys.readouterr().out.split("\n\n"))
    assert len(scores) == 2 and len(claims) == 1 and "Regularisation" in claims[0]
    with pytest.raises(SystemExit, match="have max_tokens 2000; choose another --output"):
        main(SAMPLE, tmp_path, **budget | {"tokens": 3000})


def test_an_earlier_releases_runs_are_not_mixed_with_another_precision(tmp_path):
    (tmp_path / "ours" / "checkpoints").mkdir(parents=True)
    (tmp_path / "budget.json").write_text('{"checkpoint_every": 0}')
    with pytest.raises(SystemExit, match="have precision auto"):
        main(SAMPLE, tmp_path, precision="int8")


def test_a_run_that_fails_ends_the_table_with_its_cause(tmp_path):
    with pytest.raises(SystemExit, match=r"pavel-baseline ended with status 1: .*ids-sst-train"):
        main(tmp_path, tmp_path / "runs")
