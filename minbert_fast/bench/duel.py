"""Ours and one peer take turns, so that a drift in the machine's speed falls on both."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from minbert_fast.bench.case import Case, Contender, Setup
from minbert_fast.bench.ceilings import Ceiling
from minbert_fast.bench.timing import SeparateTimer, Timer
from minbert_fast.errors import first_line
from minbert_fast.process import keep_freed_memory

Turn = Callable[[], None]


class MissingPeer(Exception):
    """It cannot run here. The message says why."""


@dataclass
class Side:
    seconds: list[float] = field(default_factory=list)  # Of one call, in each round.
    warm_up_seconds: float = 0.0  # What its first calls took beyond that: compiling, mostly.
    peak_gib: float = 0.0
    activation_gib: float = 0.0


@dataclass
class Duel:
    case: str
    peer: str
    tokens: int
    flops: float
    traffic: float
    ours: Side = field(default_factory=Side)
    theirs: Side = field(default_factory=Side)
    ceiling_seconds: dict[str, list[float]] = field(default_factory=dict)

    @property
    def ratios(self) -> list[float]:
        """How many times faster ours is, in each round."""
        return [b / a for a, b in zip(self.ours.seconds, self.theirs.seconds, strict=True)]

    @property
    def bound(self) -> str | None:
        ceilings = self.ceiling_seconds
        return max(ceilings, key=lambda bound: median(ceilings[bound]), default=None)

    def share_of_ceiling(self, side: Side) -> float | None:
        if self.bound is None:
            return None
        return median(self.ceiling_seconds[self.bound]) / median(side.seconds)


def _alternate(ours: Turn, others: Turn, rounds: int) -> None:
    for _ in range(rounds):
        others()
        ours()


def run_duel(
    case: Case, peer: str, setup: Setup, alternate: Callable[[Turn, Turn, int], Any] = _alternate
) -> Duel:
    duel = Duel(str(case), peer, case.tokens, case.flops, case.traffic)
    # A peer's kernel should pay neither for page faults nor for an earlier case's shapes.
    keep_freed_memory()
    torch.compiler.reset()
    with ExitStack() as stack:

        def start(contender: Contender) -> Timer:
            if case.tokens:
                return SeparateTimer(contender, setup, stack)
            return Timer(contender, setup, case.is_replayed)

        try:
            theirs = start(case.peers[peer])
        except Exception as error:
            raise MissingPeer(first_line(error)) from error
        ours, ceiling = start(case.ours), Ceiling(case, setup)

        def others_turn() -> None:
            duel.theirs.seconds.append(theirs.turn())
            for bound, seconds in ceiling.turn().items():
                duel.ceiling_seconds.setdefault(bound, []).append(seconds)

        rounds = {"tiny": 1, "quick": 3, "full": 5}[setup.size]
        alternate(lambda: duel.ours.seconds.append(ours.turn()), others_turn, rounds)
        for side, timer in ((duel.ours, ours), (duel.theirs, theirs)):
            side.warm_up_seconds = sum(max(0, x - median(side.seconds)) for x in timer.warm_up())
            if case.tokens:
                vars(side).update(timer.memory())
    return duel
