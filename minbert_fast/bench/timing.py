"""Times a contender, in this process or in one of its own."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from minbert_fast.bench.case import Contender, Setup, Work
from minbert_fast.ops.recording import Recorder
from minbert_fast.process import peak_host_memory_gib

_TURN_SECONDS = 0.1
_CALLS_IN_A_GRAPH = 20


class _Replayed:
    def __init__(self, work: Work, setup: Setup) -> None:
        def calls() -> None:
            for _ in range(_CALLS_IN_A_GRAPH):
                work()

        self._work, recorder = work, Recorder(setup.device)  # The graph reads the work's tensors.
        with recorder.rehearsed(work):
            self._graph, _ = recorder.record(calls)

    def __call__(self) -> None:
        self._graph.replay()
        torch.cuda.synchronize()  # Or a turn would queue many seconds of work.


class Timer:
    def __init__(self, contender: Contender, setup: Setup, is_replayed: bool = False) -> None:
        self._work, self._setup, self._calls = contender(), setup, 1
        if is_replayed:
            self._work, self._calls = _Replayed(self._work, setup), _CALLS_IN_A_GRAPH
        self._on_gpu = setup.device.type == "cuda"
        # A CUDA graph is recorded in its second call.
        self._warm_up = [self._time(0) for _ in range(3 if self._on_gpu else 1)]

    def turn(self) -> float:
        """The seconds that one call takes."""
        return self._time(0 if self._setup.size == "tiny" else _TURN_SECONDS)

    def warm_up(self) -> list[float]:
        return self._warm_up

    def memory(self) -> dict[str, float]:
        gib = torch.cuda.max_memory_allocated() / 2**30 if self._on_gpu else peak_host_memory_gib()
        count_saved = getattr(self._work, "activation_bytes", lambda: 0)
        return {"peak_gib": gib, "activation_gib": count_saved() / 2**30}

    def _time(self, at_least: float) -> float:
        started, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - started < at_least:
            self._work()
            calls += self._calls
        if self._on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls


class SeparateTimer(Timer):
    """In a process of its own, so that no contender inherits another's heap or peak."""

    def __init__(self, contender: Contender, setup: Setup, stack: ExitStack) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["minbert_fast.bench.steps"])
        self._process = stack.enter_context(ProcessPoolExecutor(1, context))
        self._process.submit(_start, contender, setup).result()

    def turn(self) -> float:
        return self._process.submit(_ask, "turn").result()

    def warm_up(self) -> list[float]:
        return self._process.submit(_ask, "warm_up").result()

    def memory(self) -> dict[str, float]:
        return self._process.submit(_ask, "memory").result()


_timer: Timer


def _start(contender: Contender, setup: Setup) -> None:
    global _timer
    _timer = Timer(contender, setup)


def _ask(method: str) -> Any:
    return getattr(_timer, method)()
