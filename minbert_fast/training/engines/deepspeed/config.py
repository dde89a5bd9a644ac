"""Completes a DeepSpeed config for this machine, with the cheapest safe step."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from minbert_fast.errors import InputError, first_line
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.settings.loading import BATCH_KEYS, Config, describe_invalid
from minbert_fast.training.engines.deepspeed import internals
from minbert_fast.training.engines.deepspeed.engine import DeepSpeedSetup, offload_device
from minbert_fast.training.engines.engine import FIRST_SCALE_POWER
from minbert_fast.training.ranks import Ranks

# DeepSpeed's default, 500 million elements, is allocated anew in every backward pass.
_BUCKET_ELEMENTS = 4_000_000
# These do not say how gradients are reduced or applied, or else the short step follows them.
_BESIDE_THE_STEP = (
    *(*BATCH_KEYS, "gradient_clipping", "bf16", "fp16", "zero_optimization", "scheduler"),
    *("tensorboard", "csv_monitor", "wandb", "comet", "steps_per_print", "timers"),
)
# With these an update would not be plain AdamW's, or a checkpoint could not hold its state.
_UNSUPPORTED = {
    "bf16": ("bf16_master_weights_and_grads", "bf16_optimizer_states"),
    "fp16": ("fp16_master_weights_and_grads",),
    "zero_optimization": (
        *("zenflow", "zero_quantized_weights", "zero_quantized_gradients"),
        *("zero_quantized_nontrainable_weights", "cpu_offload", "cpu_offload_param"),
    ),
}


def complete(
    config: Config, stage: int, precision: str, optimizer_class: Any, ranks: Ranks, output: Path
) -> DeepSpeedSetup:
    deepspeed, device = copy.deepcopy(config.deepspeed), ranks.device
    zero = deepspeed.setdefault("zero_optimization", {})
    zero["stage"] = stage
    _refuse_unsupported(deepspeed)
    bars_short_step = _what_bars_the_short_step(deepspeed, optimizer_class)
    # Without ZeRO, DeepSpeed's bf16 mode gives no access to its master weights.
    autocast = precision == "bf16" and stage == 0
    deepspeed.setdefault("bf16", {})["enabled"] = precision == "bf16" and not autocast
    deepspeed.setdefault("fp16", {})["enabled"] = precision == "fp16"
    deepspeed["fp16"].setdefault("initial_scale_power", FIRST_SCALE_POWER)
    # Its timer waits for the device twice a step.
    deepspeed.setdefault("timers", {"throughput": {"enabled": False}})

    offloads = offload_device(zero, "offload_optimizer") != "none"
    special = offloads or precision == "fp16" or "data_types" in deepspeed
    clips_in_optimizer = not bars_short_step or stage == 0 or (stage < 3 and not special)
    max_grad_norm = deepspeed["gradient_clipping"]
    deepspeed["bf16"].setdefault("check_grad_overflow", not clips_in_optimizer)
    if clips_in_optimizer:
        deepspeed["gradient_clipping"] = 0.0
    if clips_in_optimizer and stage:
        zero.setdefault("compute_grad_norm", False)
        if device.type == "cpu":
            zero.setdefault("reduce_scatter", False)
    if not bars_short_step:
        zero["contiguous_gradients"] = False  # Its bucket would lie unused.
    bucket = _BUCKET_ELEMENTS if device.type == "cpu" else 10 * _BUCKET_ELEMENTS
    zero.setdefault("reduce_bucket_size", bucket)
    if stage == 3:
        # By default it keeps a billion gathered weights for the backward pass, and so all of BERT.
        for key, value in (("max_reuse_distance", 0), ("prefetch_bucket_size", _BUCKET_ELEMENTS)):
            if key not in zero:
                zero.setdefault(f"stage3_{key}", value)
    deepspeed |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    for monitor in ("tensorboard", "csv_monitor"):
        if monitor in deepspeed:
            deepspeed[monitor] = {"output_path": str(output), "job_name": monitor} | deepspeed[
                monitor
            ]

    completed = DeepSpeedSetup(
        precision,
        autocast,
        max_grad_norm,
        optimizer_class,
        deepspeed,
        clips_in_optimizer,
        bars_short_step,
    )
    with internals.connected(ranks):
        _check_with_deepspeed(completed.for_stage(config.settings.lr, 0.0, sys.maxsize), device)
    return completed


def _what_bars_the_short_step(deepspeed: dict[str, Any], optimizer_class: Any) -> str | None:
    if deepspeed["zero_optimization"]["stage"] != 1:
        return "zero_optimization.stage"
    if optimizer_class is not FusedAdamW:
        return "minbert.optimizer"
    others = [key for key in deepspeed if key not in _BESIDE_THE_STEP]
    for section, known in (("zero_optimization", "stage"), ("bf16", "enabled")):
        others += [f"{section}.{key}" for key in deepspeed.get(section, {}) if key != known]
    return next(iter(others), None)


def _refuse_unsupported(deepspeed: dict[str, Any]) -> None:
    for section, keys in _UNSUPPORTED.items():
        for key in filter(deepspeed.get(section, {}).get, keys):
            raise InputError(f"{section}.{key} is not supported")
    zero = deepspeed["zero_optimization"]
    for key, least_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        device = offload_device(zero, key)
        if device not in ("none", "cpu"):
            raise InputError(f"zero_optimization.{key}.device is {device}; only cpu is supported")
        if device == "cpu" and zero["stage"] < least_stage:
            raise InputError(f"zero_optimization.{key} needs ZeRO stage {least_stage} or above")


def _check_with_deepspeed(config: dict[str, Any], device: torch.device) -> None:
    """Turns what DeepSpeed would raise later, with a traceback, into one line now."""
    deepspeed = internals.import_deepspeed(device.type)
    scheduler = config.get("scheduler")
    schedulers = deepspeed.runtime.lr_schedules.VALID_LR_SCHEDULES
    if scheduler and scheduler.get("type") not in schedulers:
        raise InputError(f"scheduler.type must be one of {', '.join(schedulers)}")
    if scheduler:
        build = getattr(deepspeed.runtime.lr_schedules, scheduler["type"])
        try:
            build(torch.optim.AdamW([torch.zeros(1)]), **scheduler.get("params", {}))
        except (TypeError, ValueError) as error:
            raise InputError(f"scheduler.params: {first_line(error)}") from None
    try:
        deepspeed.DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        key = error.errors()[0]["loc"][:1]
        holders = (name for name, each in config.items() if isinstance(each, dict) and key)
        section = next((name for name in holders if key[0] in config[name]), "DeepSpeed config")
        raise InputError(describe_invalid(error, section)) from None
    except (AssertionError, ValueError, TypeError, deepspeed.DeepSpeedConfigError) as error:
        raise InputError(f"DeepSpeed refuses the config: {first_line(error)}") from None
