"""This process's place among the ranks, and its share of the machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from minbert_fast.errors import InputError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        on_gpu = torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu"
        device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def connect(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # The launcher gives every rank all the cores, and they would fight over them.
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = int(os.environ.get("LOCAL_SIZE", 1))
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed needs it, even with no launcher.
        if dist.is_initialized():
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if self.count > 1:
            dist.init_process_group(backend)
        else:
            # One rank needs no launcher and no port, so two runs on a machine do not collide.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    @contextmanager
    def disconnecting(self) -> Iterator[None]:
        """A process group that outlives the job can abort the interpreter as it exits."""
        yield
        self.wait_for_all()
        dist.destroy_process_group()

    def sum(self, values: Tensor) -> Tensor:
        if self.count > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values

    def gather(self, value: Result) -> list[Result]:
        """Every rank's, in their order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def largest(self, value: int) -> int:
        if self.count > 1:
            dist.all_reduce(box := torch.tensor(value, device=self.device), dist.ReduceOp.MAX)
            return int(box)
        return value

    def on_first(self, action: Callable[[], Result]) -> Result:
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

    def wait_for_all(self) -> None:
        if self.count > 1:
            dist.barrier()
