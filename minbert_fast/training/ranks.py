"""This process's place among the ranks."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.ops.cards import default_device
from minbert_fast.training.stopping import Stopped


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        stays_on_cpu = os.environ.get("DS_ACCELERATOR") == "cpu"
        device = torch.device("cpu") if stays_on_cpu else default_device(local_rank)
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Several ranks keep their group until the process ends, as they cannot form it twice."""
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            if self.count == 1 or dist.is_initialized():
                yield
                return
            self._connect()
            try:
                yield
            except Stopped:
                _disconnect_at_exit()
                raise
            _disconnect_at_exit()  # Not after a fault, when the other ranks may never come.

    def _connect(self) -> None:
        """A rank on a CPU and one on a GPU would wait for each other for ever."""
        store, *_ = next(dist.rendezvous("env://", self.rank, self.count))
        store.set(f"minbert/device/{self.rank}", self.device.type)
        devices = [store.get(f"minbert/device/{rank}").decode() for rank in range(self.count)]
        if len(set(devices)) > 1:
            raise InputError(
                f"rank {devices.index('cuda')} has a GPU, and rank {devices.index('cpu')} has none "
                "that it can use; mend that, or set DS_ACCELERATOR=cpu on every node"
            )
        own = dist.PrefixStore("default_pg", store)
        dist.init_process_group(self.backend, store=own, rank=self.rank, world_size=self.count)

    def sum(self, values: Tensor) -> Tensor:
        return self.sum_in_place(values.to(self.device, copy=True)) if self.count > 1 else values

    def sum_in_place(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def from_first(self, tensor: Tensor) -> Tensor:
        """The other ranks give any tensor of the same shape and dtype."""
        if self.count > 1:
            dist.broadcast(tensor := tensor.to(self.device), 0)
        return tensor

    def gather[Result](self, value: Result) -> list[Result]:
        """Every rank's, in their order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def largest(self, value: int) -> int:
        if self.count > 1:
            dist.all_reduce(box := torch.full((), value, device=self.device), dist.ReduceOp.MAX)
            return int(box)
        return value

    def on_first[Result](self, action: Callable[[], Result]) -> Result:
        """The first rank acts. Every rank gets its result, or its InputError."""
        box: list[Any] = [None]
        try:
            box[0] = action() if self.is_first else None
        except InputError as error:
            box[0] = error
        if self.count > 1:
            dist.broadcast_object_list(box)
        if isinstance(box[0], InputError):
            raise box[0]
        return box[0]


def is_lost_contact(error: RuntimeError) -> bool:
    """Gloo raises a plain RuntimeError."""
    return isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error)


def _disconnect_at_exit() -> None:
    """A process group that is still open can abort the interpreter as it ends."""
    dist.barrier()
    atexit.register(_disconnect)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
