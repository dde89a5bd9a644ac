"""Every use of DeepSpeed's private API, and its import. tests/training/ covers each."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.process import kept_environment
from minbert_fast.training.engines.state import Piece, Shard, State
from minbert_fast.training.ranks import Ranks


@cache
def import_deepspeed(device_type: str) -> Any:
    # Its logger binds to stdout, which is for results. Its notices at import say what a run's
    # first line says too.
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr), kept_environment():
            # By itself it takes any card that it can count, even one that torch cannot use.
            os.environ["DS_ACCELERATOR"] = device_type
            import deepspeed

            chosen = deepspeed.get_accelerator().device_name()
    except ModuleNotFoundError as error:
        raise InputError(f"this run needs DeepSpeed, which does not import ({error})") from None
    finally:
        logging.disable(logging.NOTSET)
    if chosen != device_type:
        raise InputError(
            f"DeepSpeed was imported earlier and chose {chosen}, but this run is on {device_type}; "
            f"set DS_ACCELERATOR={device_type} before Python starts"
        )
    logger = logging.getLogger("DeepSpeed")
    # No user can act on these. Its schedulers give the second as they are built.
    noise = ("untested optimizer", "from scheduler before it has started")
    logger.addFilter(lambda record: not any(each in record.getMessage() for each in noise))
    # ZeRO-3 calls two collectives by names that torch is retiring, which no user can change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is depr", FutureWarning)
    # Only inference uses this op, and the first start would spend 90 seconds compiling it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


@contextlib.contextmanager
def connected(ranks: Ranks) -> Iterator[None]:
    """DeepSpeed needs a process group and LOCAL_RANK, even for one process with no launcher.

    All that it changes about the process is undone at the end.
    """
    deepspeed = import_deepspeed(ranks.device.type)
    with contextlib.ExitStack() as undoing:
        # ZeRO-3 puts its own function there, for the whole process.
        undoing.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
        if "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = "0"
            undoing.callback(os.environ.pop, "LOCAL_RANK", None)
        if is_alone := not dist.is_initialized():
            undoing.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps it.
            # A store in memory takes no port, so two runs on a machine do not collide.
            dist.init_process_group(ranks.backend, store=dist.HashStore(), rank=0, world_size=1)
        deepspeed.init_distributed(verbose=False)
        if is_alone:
            # Unlike torch's, it also clears the groups that DeepSpeed has cached.
            undoing.callback(deepspeed.comm.destroy_process_group)
        yield


def gradient_shards(engine: Any) -> list[Tensor]:
    """This rank's part of the averaged gradient, between backward and step at stage 1 or 2."""
    groups = engine.optimizer.averaged_gradients.values()
    return [shard for group in groups for shard in group or ()]


class FlatGroup(NamedTuple):
    """At stage 1 or 2, a group's parameters are views of one tensor, which the ranks divide."""

    params: list[Tensor]
    flat: Tensor
    partition: Tensor  # This rank's part of `flat`.


def flat_groups(engine: Any, rank: int) -> list[FlatGroup]:
    zero = engine.optimizer
    parts = (
        zero.round_robin_bit16_groups,
        zero.bit16_groups_flat,
        zero.parallel_partitioned_bit16_groups,
    )
    return [FlatGroup(params, flat, each[rank]) for params, flat, each in zip(*parts, strict=True)]


def state(engine: Any, params: dict[str, Tensor], ranks: Ranks) -> State:
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        return State.unshared(engine.basic_optimizer, params)
    if stage == 3:
        masters = enumerate(zero.fp32_partitioned_groups_flat)
        shards = [Shard(zero.sub_group_to_group_id[index], master) for index, master in masters]
        pieces = dict(_pieces_of_parameters(zero.fp16_groups, ranks.rank))
    else:
        shards = [Shard(*each) for each in enumerate(zero.single_partition_of_fp32_groups)]
        pieces = dict(_pieces_of_groups(flat_groups(engine, ranks.rank)))
    by_name = {name: pieces[param] for name, param in params.items()}
    return State(engine.basic_optimizer, shards, by_name, ranks if ranks.count > 1 else None)


def _pieces_of_parameters(groups: list[list[Any]], rank: int) -> Iterator[tuple[Tensor, Piece]]:
    """Stage 3 divides each parameter, and lays this rank's parts end to end."""
    for index, group in enumerate(groups):
        offset = 0
        for param in group:
            room = param.partition_numel()
            size = max(0, min(room, param.ds_numel - rank * room))
            yield param, Piece(param.ds_shape, index, offset, rank * room, size)
            offset += room


def _pieces_of_groups(groups: list[FlatGroup]) -> Iterator[tuple[Tensor, Piece]]:
    for index, (params, _, partition) in enumerate(groups):
        for param in params:
            offset = int(param.storage_offset() - partition.storage_offset())
            start, end = max(0, offset), min(len(partition), offset + param.numel())
            yield param, Piece(param.shape, index, start, start - offset, max(0, end - start))


def use_weights_as_masters(engine: Any, rank: int) -> None:
    """In fp32, stages 1 and 2 would keep a copy of their part, and copy it back in each step."""
    zero = engine.optimizer
    pairs = zip(zero.single_partition_of_fp32_groups, flat_groups(engine, rank), strict=True)
    for master, group in pairs:
        master.data = group.partition.data
    zero._link_all_hp_params()  # Its views would keep the old copies alive.


def replace_reduction_and_update(engine: Any, update: Callable[[], None]) -> None:
    """Then `engine.backward` leaves each gradient as it is, and `engine.step` calls `update`."""
    engine.enable_backward_allreduce = False
    engine.optimizer.step = update


def report_overflow(engine: Any, overflowed: bool) -> None:
    """As ZeRO's own step does, for fp16's loss scale and for the scheduler."""
    engine.optimizer.overflow = overflowed
    engine.optimizer._update_scale(overflowed)


def report_loss(engine: Any, loss: Tensor) -> None:
    """For its monitors, which would wait for the device to read their own copy."""
    engine.losses = loss


def loss_scale_state(engine: Any) -> dict[str, Any]:
    """The attributes of fp16's loss scaler, to read or to update."""
    return vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}


@torch.no_grad()
def publish_masters(engine: Any) -> None:
    """Brings the model on every rank up to date with master shards that we have changed."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        for group in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        # Small parameters stay gathered between steps, and would keep their old values.
        zero._partition_all_parameters()
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
    elif stage:
        zero.update_lp_params()
