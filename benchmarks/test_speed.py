from statistics import median
from typing import Any

import pytest

from minbert_fast.bench.case import Case
from minbert_fast.bench.duel import MissingPeer, Turn, run_duel
from minbert_fast.bench.results import Results


def test_against_a_peer(benchmark: Any, results: Results, case: Case, peer: str) -> None:
    def alternate(ours: Turn, others: Turn, rounds: int) -> None:
        benchmark.pedantic(ours, setup=others, rounds=rounds)

    try:
        duel = run_duel(case, peer, results.setup, alternate)
    except MissingPeer as reason:
        results.missing[peer] = str(reason)
        pytest.skip(f"{peer}: {reason}")
    results.duels.append(duel)
    # pytest-benchmark's own figure is a whole turn, in which a fast kernel runs many times.
    benchmark.extra_info.update(seconds=median(duel.ours.seconds), faster_by=median(duel.ratios))
    # A ratio pairs the two sides' turns, and pytest-benchmark must have timed each of ours.
    assert len(duel.ours.seconds) == len(duel.theirs.seconds) == benchmark.stats["rounds"]
    assert sum(duel.ours.seconds) <= benchmark.stats["total"]
