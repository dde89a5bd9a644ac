"""Completes a DeepSpeed config for this machine: its precision, and the cheapest safe step."""

import copy
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from minbert_fast.errors import InputError, first_line
from minbert_fast.ops import backend
from minbert_fast.optim.adamw import FusedAdamW
from minbert_fast.settings.loading import Config, automatic_schedule, describe_invalid
from minbert_fast.training.engines.deepspeed.internals import import_deepspeed

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# DeepSpeed's default, 500 million elements, is allocated anew in every backward pass.
_BUCKET_ELEMENTS = 4_000_000
# With these an update would not be plain AdamW's, or a checkpoint could not hold its state.
_UNSUPPORTED = {
    "bf16": ("bf16_master_weights_and_grads", "bf16_optimizer_states"),
    "fp16": ("fp16_master_weights_and_grads",),
    "zero_optimization": (
        *("zenflow", "zero_quantized_weights", "zero_quantized_gradients"),
        *("zero_quantized_nontrainable_weights", "cpu_offload", "cpu_offload_param"),
    ),
}


@dataclass(frozen=True)
class EngineConfig:
    deepspeed: dict[str, Any]
    precision: str
    autocast: bool  # Whether the weights stay in fp32, and only the products are in `precision`.
    # Whether we take the gradient norm and hand the optimizer a scale. DeepSpeed's own clipping
    # and overflow check cost several more passes over the gradients.
    clips_in_optimizer: bool
    max_grad_norm: float
    optimizer_class: Any

    @property
    def zero_stage(self) -> int:
        return self.deepspeed["zero_optimization"]["stage"]

    def for_stage(self, lr: float, warmup: float, steps: int) -> dict[str, Any]:
        """A copy for DeepSpeed, with the scheduler's "auto" values filled in."""
        deepspeed, automatic = copy.deepcopy(self.deepspeed), automatic_schedule(lr, warmup, steps)
        params = deepspeed.get("scheduler", {}).get("params", {})
        params |= {key: automatic[key] for key, value in params.items() if value == "auto"}
        return deepspeed


def configure(config: Config, device: torch.device, output: Path) -> EngineConfig:
    deepspeed = copy.deepcopy(config.deepspeed)
    zero = deepspeed.setdefault("zero_optimization", {})
    stage = zero.setdefault("stage", 0)
    if type(stage) is not int or stage not in range(4):
        raise InputError(f"zero_optimization.stage is {stage!r}; expected 0, 1, 2 or 3")
    _refuse_unsupported(deepspeed)
    if config.settings.graph_replay and (stage == 3 or config.accumulation > 1):
        raise InputError(
            "minbert.graph_replay needs ZeRO stage 0 to 2 and no gradient accumulation: a graph "
            "reads its weights from fixed addresses, and overwrites its last gradients"
        )
    precision = _precision(deepspeed, device, stage)
    # Without ZeRO, DeepSpeed's bf16 mode gives no access to its master weights.
    autocast = precision == "bf16" and stage == 0
    deepspeed.setdefault("bf16", {})["enabled"] = precision == "bf16" and not autocast
    deepspeed.setdefault("fp16", {})["enabled"] = precision == "fp16"

    offload = zero.get("offload_optimizer")
    offloads = isinstance(offload, dict) and offload.get("device", "none") != "none"
    special = offloads or precision == "fp16" or "data_types" in deepspeed
    clips_in_optimizer = stage == 0 or (stage < 3 and not special)
    max_grad_norm = deepspeed["gradient_clipping"]
    deepspeed["bf16"].setdefault("check_grad_overflow", not clips_in_optimizer)
    if clips_in_optimizer:
        deepspeed["gradient_clipping"] = 0.0
    if clips_in_optimizer and stage:
        zero.setdefault("compute_grad_norm", False)
        if device.type == "cpu":
            zero.setdefault("reduce_scatter", False)
    if device.type == "cpu":
        zero.setdefault("reduce_bucket_size", _BUCKET_ELEMENTS)
    else:
        zero.setdefault("reduce_bucket_size", 10 * _BUCKET_ELEMENTS)
    deepspeed |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    for monitor in ("tensorboard", "csv_monitor"):
        if monitor in deepspeed:
            deepspeed[monitor] = {"output_path": str(output), "job_name": monitor} | deepspeed[
                monitor
            ]

    optimizer_class = _optimizer_class(config.settings.optimizer)
    completed = EngineConfig(
        deepspeed, precision, autocast, clips_in_optimizer, max_grad_norm, optimizer_class
    )
    _check_with_deepspeed(completed.for_stage(config.settings.lr, 0.0, sys.maxsize))
    return completed


def _refuse_unsupported(deepspeed: dict[str, Any]) -> None:
    for section, keys in _UNSUPPORTED.items():
        for key in filter(deepspeed.get(section, {}).get, keys):
            raise InputError(f"{section}.{key} is not supported")
    zero = deepspeed["zero_optimization"]
    for key, least_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        device = zero[key].get("device", "none") if isinstance(zero.get(key), dict) else "none"
        if device not in ("none", "cpu"):
            raise InputError(f"zero_optimization.{key}.device is {device}; only cpu is supported")
        if device == "cpu" and zero["stage"] < least_stage:
            raise InputError(f"zero_optimization.{key} needs ZeRO stage {least_stage} or above")


def _precision(deepspeed: dict[str, Any], device: torch.device, stage: int) -> str:
    bf16, fp16 = (deepspeed.get(name, {}).get("enabled") for name in ("bf16", "fp16"))
    for name, value in (("bf16", bf16), ("fp16", fp16)):
        if not isinstance(value, bool | None):
            raise InputError(f'{name}.enabled is {value!r}; expected true, false or "auto"')
    if bf16 and fp16:
        raise InputError("bf16.enabled and fp16.enabled are both true; choose one")
    fp16_runs = device.type == "cuda" and stage > 0
    if fp16 and not fp16_runs:
        raise InputError("fp16.enabled needs a GPU and ZeRO stage 1 or above; use bf16 or fp32")
    if bf16 or fp16:
        return "bf16" if bf16 else "fp16"
    interpreted = backend.forced_name() == backend.TRITON and backend.triton_is_interpreted()
    if bf16 is False or interpreted:
        return "fp32"
    if backend.has_native_bf16(device):
        return "bf16"
    return "fp16" if fp16_runs and fp16 is None else "fp32"


def _optimizer_class(name: str) -> Any:
    if name == "fused":
        return FusedAdamW
    if name == "torch":
        return lambda *args, **options: torch.optim.AdamW(*args, **options, fused=True)
    try:
        return import_module("apex.optimizers").FusedAdam
    except ImportError as error:
        raise InputError(
            f"minbert.optimizer is apex, but NVIDIA Apex does not import ({error}); "
            "it is built from source, and the PyPI package of that name is something else"
        ) from None


def _check_with_deepspeed(config: dict[str, Any]) -> None:
    """Turns what DeepSpeed would raise later, with a traceback, into one line now."""
    deepspeed = import_deepspeed()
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
    deepspeed.init_distributed(verbose=False)  # Or it would check the batch sizes for one rank.
    try:
        deepspeed.DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        key = error.errors()[0]["loc"][:1]
        holders = (name for name, each in config.items() if isinstance(each, dict) and key)
        section = next((name for name in holders if key[0] in config[name]), "DeepSpeed config")
        raise InputError(describe_invalid(error, section)) from None
    except (AssertionError, ValueError, TypeError, deepspeed.DeepSpeedConfigError) as error:
        raise InputError(f"DeepSpeed refuses the config: {first_line(error)}") from None
