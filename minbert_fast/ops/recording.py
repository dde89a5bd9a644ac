"""Records CUDA graphs that share their memory, as only one of them runs at a time."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

MOST_GRAPHS = 256  # Each takes memory, and time to record.
_MOST_OF_THE_CARD = 1 / 4


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._room = _MOST_OF_THE_CARD * card_bytes(device)
        self._count = 0

    def full_reason(self, spares_memory: bool) -> str | None:
        """Why it should record no more."""
        if self._count >= MOST_GRAPHS:
            return f"{MOST_GRAPHS} shapes of batch have graphs already"
        if spares_memory and self._room <= 0:
            return "the graphs hold a quarter of the GPU's memory already"
        return None

    @contextmanager
    def rehearsed(self, work: Callable[[], object]) -> Iterator[None]:
        """Around the recordings for one shape of batch. `work` first runs as usual, to compile the
        kernels, which no graph may do. No random number is used up."""
        self._count += 1
        with (
            torch.cuda.device(self.device),
            torch.random.fork_rng([self.device]),
            # The backward pass then runs on this thread, which is the one that records.
            torch.autograd.set_multithreading_enabled(False),
        ):
            # Not on the graphs' stream. cuBLAS then takes that stream's workspace from their pool,
            # where it stays valid though torch.compile may free every workspace.
            work()
            yield

    def record[Result](self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing another graph would spoil this one.
        try:
            # Other threads, such as a data loader's and NCCL's, may go on using the card.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                before = torch.cuda.memory_reserved(self.device)
                result = work()
                self._room -= torch.cuda.memory_reserved(self.device) - before
        except RuntimeError as error:
            error.add_note("minbert_fast was recording a CUDA graph; graph_replay turns that off")
            raise
        finally:
            if collects:
                gc.enable()
        return graph, result


def card_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]
