"""A system in a process of its own, so that its peak memory and its threads are its own."""

import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.prediction.systems import SYSTEMS, Embed

_SETTLING = 0.2  # Seconds, in which the last system's idle threads stop spinning.
_loaded: list[Embed] = []


class Worker:
    def __init__(self, system: str, model: str, folder: Path, limit: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context)
        self._call(_load, system, model, folder, limit)

    def seconds(self, calls: list[list[str]]) -> list[float]:
        time.sleep(_SETTLING)
        return self._call(_seconds, calls)

    def vectors(self, texts: list[str]) -> np.ndarray:
        return self._call(_vectors, texts)

    def peak_gib(self) -> float:
        return self._call(_peak_gib)

    def close(self) -> None:
        self._pool.shutdown()

    def _call(self, function: Any, *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments).result()


def _load(system: str, model: str, folder: Path, limit: int) -> None:
    warnings.filterwarnings("ignore", "minbert_fast: cut")
    _loaded.append(SYSTEMS[system](model, folder, limit))


def _vectors(texts: list[str]) -> np.ndarray:
    vectors = _loaded[0](texts)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _seconds(calls: list[list[str]]) -> list[float]:
    seconds = []
    for texts in calls:
        started = time.perf_counter()
        _loaded[0](texts)
        seconds.append(time.perf_counter() - started)
    return seconds


def _peak_gib() -> float:
    """`getrusage` would count the parent's, from before the new program began."""
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 2**20
