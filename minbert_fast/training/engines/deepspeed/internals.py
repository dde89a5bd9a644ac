"""Every use of DeepSpeed's private API, and its import. tests/training/ covers each."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minbert_fast.errors import InputError
from minbert_fast.training.ranks import Ranks


@cache
def import_deepspeed() -> Any:
    # Its logger binds to stdout, which is for results. Its notices at import say what a run's
    # first line says too.
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            import deepspeed
    except ModuleNotFoundError as error:
        raise InputError(f"this run needs DeepSpeed, which does not import ({error})") from None
    finally:
        logging.disable(logging.NOTSET)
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
    deepspeed = import_deepspeed()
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


def master_shards(engine: Any) -> list[Tensor]:
    """This rank's part of the fp32 weights; at stage 0, all of them."""
    return [shard for _, shard in grouped_master_shards(engine)]


def grouped_master_shards(engine: Any) -> list[tuple[int, Tensor]]:
    """Each with the index of its parameter group."""
    if engine.zero_optimization_stage() == 3:
        shards = enumerate(engine.optimizer.fp32_partitioned_groups_flat)
        return [(engine.optimizer.sub_group_to_group_id[i], shard) for i, shard in shards]
    groups = enumerate(engine.basic_optimizer.param_groups)
    return [(index, param) for index, group in groups for param in group["params"]]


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
