import json
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from minbert_fast.bench import duel, kernels, suite, timing
from minbert_fast.bench.case import Case, Setup
from minbert_fast.cli import app
from minbert_fast.ops import int8
from minbert_fast.ops.cpu import activation

pytestmark = pytest.mark.slow


needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a CPU's run")


@pytest.fixture(autouse=True)
def untouched_allocator(monkeypatch):
    monkeypatch.setattr(duel, "keep_freed_memory", lambda: None)


def bench(folder, only):
    return CliRunner().invoke(app, ["bench", "--size=tiny", f"--only={only}", f"--output={folder}"])


def saved(folder):
    return json.loads((folder / "bench.json").read_text())


@needs_no_gpu
def test_bench_prints_saves_draws_and_lists_missing_peers(tmp_path):
    done, content = bench(tmp_path, "Attention, forward:"), saved(tmp_path)
    assert done.exit_code == 0
    assert [each["peer"] for each in content["comparisons"]][:2] == ["torch eager", "SDPA"]
    assert content["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert content["hardware"]["threads"] == torch.get_num_threads()
    assert content["missing"]["flash-attn"] == "needs a GPU"
    assert "Missing: flash-attn: needs a GPU" in done.stdout and "| SDPA " in done.stdout
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_compiled_peer_compiles_once(monkeypatch):
    monkeypatch.setattr(Setup, "require_time_to_compile", lambda _: None)
    setup = Setup.on_this_machine("tiny")
    case = next(each for each in kernels.cases(setup) if each.subject == "bias + GELU, forward")
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    duel.run_duel(case, "torch.compile", setup)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled + 1


def test_a_slow_first_call_counts_as_warm_up_and_not_as_a_round(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(first, later):
        durations = chain([first], repeat(later))

        def work():
            clock.now += next(durations)

        return lambda: work

    case = Case("a case", None, taking(1, 1), {"a peer": taking(62, 2)})
    result = duel.run_duel(case, "a peer", Setup.on_this_machine("tiny"))
    assert (result.ours.warm_up_seconds, result.theirs.warm_up_seconds) == (0, 60)
    assert result.ratios == [2]


def test_an_interrupt_keeps_what_was_measured(tmp_path, monkeypatch):
    def stopped_after_one(case, peer, setup):
        if saved(tmp_path)["comparisons"]:
            raise KeyboardInterrupt
        return duel.run_duel(case, peer, setup)

    monkeypatch.setattr(suite, "run_duel", stopped_after_one)
    assert "the last 3 comparisons: the run was stopped" in bench(tmp_path, "bias + GELU").stdout
    assert len(saved(tmp_path)["comparisons"]) == 1


def test_a_case_that_fails_is_reported_and_a_later_call_adds_it(tmp_path, monkeypatch):
    def failing_first(case, peer, setup):
        if "backward" in case.subject:
            raise RuntimeError("an illegal memory access")
        return duel.run_duel(case, peer, setup)

    with monkeypatch.context() as patch:
        patch.setattr(suite, "run_duel", failing_first)
        done = bench(tmp_path, "bias + GELU")
    assert done.exit_code == 1 and "it FAILED: an illegal memory access" in done.stdout
    (measured,) = saved(tmp_path)["comparisons"]
    later = suite.run("tiny", "bias + GELU", tmp_path, goes_on=True)
    assert "FAILED" not in later.tables() and not later.failed_cases
    assert [each == measured for each in saved(tmp_path)["comparisons"]] == [True, False]


def test_an_unknown_case_is_an_error_that_lists_the_cases(tmp_path):
    done = bench(tmp_path, "softmax")
    assert done.exit_code == 1 and '"softmax"' in done.stderr and "bias + GELU" in done.stderr


def test_against_chooses_peers_by_name(tmp_path):
    flags = ["bench", "--size=tiny", "--only=Attention, forward:", f"--output={tmp_path}"]
    done = CliRunner().invoke(app, [*flags, "--against=sdpa"])
    assert done.exit_code == 1 and 'no peer "sdpa"; there are torch eager; ' in done.stderr
    assert CliRunner().invoke(app, [*flags, "--against=SDPA"]).exit_code == 0
    assert [each["peer"] for each in saved(tmp_path)["comparisons"]] == ["SDPA"]


def test_earlier_results_are_kept(tmp_path):
    (tmp_path / "bench.json").write_text("[1]")
    assert "already holds a bench.json" in bench(tmp_path, "bias + GELU").stderr
    assert saved(tmp_path) == [1]


def test_an_output_that_is_a_file_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write to" in bench(tmp_path / "file", "bias + GELU").stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_passes(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(device == "cuda"))
    done = CliRunner().invoke(app, ["check"])
    assert done.exit_code == 0, done.stdout
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"ok"}


@needs_no_gpu
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_check_names_a_wrong_kernel(factor, monkeypatch):
    real = activation.backward
    monkeypatch.setattr(activation, "backward", lambda grad, *rest: real(grad * factor, *rest))
    done = CliRunner().invoke(app, ["check"])
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.exit_code == 1 and failed and all("bias + GELU" in line for line in failed)


@needs_no_gpu
def test_check_names_a_wrong_int8_unit(monkeypatch):
    if Setup.on_this_machine("tiny").own_unit(is_int8=True) is None:
        pytest.skip("this processor has no int8 kernel")
    monkeypatch.setattr(int8, "_OUTLIERS", 1)
    done = CliRunner().invoke(app, ["check"])
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.exit_code == 1 and failed and all("int8" in line for line in failed)
