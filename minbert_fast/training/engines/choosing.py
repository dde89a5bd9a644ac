"""Chooses a run's engine and its precision."""

from pathlib import Path
from typing import Any

import torch

from minbert_fast.errors import InputError
from minbert_fast.ops import backend
from minbert_fast.ops._linear import check_int8_runs
from minbert_fast.settings.loading import BATCH_KEYS, Config
from minbert_fast.training.engines.engine import HALF_PRECISIONS, Setup
from minbert_fast.training.engines.optimizing import optimizer_class
from minbert_fast.training.engines.plain import PlainSetup
from minbert_fast.training.ranks import Ranks

# Of DeepSpeed's sections, the plain engine reads these, and in them only "enabled".
_SWITCHES = ("bf16", "fp16", "tensorboard")


def configure(
    config: Config,
    ranks: Ranks,
    output: Path,
    settled_precision: str | None = None,
    needs_deepspeed: bool = False,
) -> Setup:
    """`settled_precision` is what "auto" stands for, where that is already decided."""
    is_plain = ranks.count == 1 and not needs_deepspeed and _is_plain(config.deepspeed)
    stage = 0 if is_plain else _zero_stage(config)
    if config.settings.graph_replay and stage == 3:
        raise InputError(
            "minbert.graph_replay needs ZeRO stage 0 to 2, as a graph reads its weights from fixed "
            "addresses"
        )
    fp16_runs = ranks.device.type == "cuda" and (is_plain or stage > 0)
    precision = _precision(config, ranks.device, fp16_runs, settled_precision)
    optimizer = optimizer_class(config.settings.optimizer)
    if not is_plain:
        from minbert_fast.training.engines.deepspeed.config import complete

        return complete(config, stage, precision, optimizer, ranks, output)
    return PlainSetup(
        precision=precision,
        autocast=precision in HALF_PRECISIONS,
        max_grad_norm=config.deepspeed["gradient_clipping"],
        optimizer_class=optimizer,
        tensorboard=output / "tensorboard" if _switch(config, "tensorboard") else None,
    )


def leaves_precision_open(config: Config) -> bool:
    switches = _switch(config, "bf16"), _switch(config, "fp16")
    return config.settings.precision == "auto" and switches == (None, None)


def _is_plain(sections: dict[str, Any]) -> bool:
    return all(
        value.keys() <= {"enabled"}
        if key in _SWITCHES
        else key in (*BATCH_KEYS, "gradient_clipping")
        for key, value in sections.items()
    )


def _zero_stage(config: Config) -> int:
    """DeepSpeed's default is 0. The default recipe's is 1, as in configs/ds.json."""
    usual = 1 if config.is_default else 0
    stage = config.deepspeed.get("zero_optimization", {}).get("stage", usual)
    if type(stage) is not int or stage not in range(4):
        raise InputError(f"zero_optimization.stage is {stage!r}; expected 0, 1, 2 or 3")
    return stage


def _switch(config: Config, section: str) -> bool | None:
    value = config.deepspeed.get(section, {}).get("enabled")
    if not isinstance(value, bool | None):
        raise InputError(f'{section}.enabled is {value!r}; expected true, false or "auto"')
    return value


def _precision(config: Config, device: torch.device, fp16_runs: bool, settled: str | None) -> str:
    bf16, fp16 = _switch(config, "bf16"), _switch(config, "fp16")
    named = config.settings.precision
    if named == "int8" or (settled == "int8" and leaves_precision_open(config)):
        check_int8_runs(device)
        return "int8"
    if named != "auto":
        bf16, fp16 = named == "bf16", named == "fp16"
    if bf16 and fp16:
        raise InputError("bf16.enabled and fp16.enabled are both true; choose one")
    if fp16 and not fp16_runs:
        raise InputError("fp16 needs a GPU, and with DeepSpeed a ZeRO stage; use bf16 or fp32")
    if bf16 or fp16:
        return "bf16" if bf16 else "fp16"
    interpreted = backend.forced_name() == backend.TRITON and backend.triton_is_interpreted()
    if bf16 is False or interpreted:
        return "fp32"
    if settled in ("fp32", "bf16"):  # A resumed run keeps its precision, even on another machine.
        return settled
    if backend.has_native_bf16(device):
        return "bf16"
    return "fp16" if fp16_runs and fp16 is None else "fp32"
