"""Reads a config: its parents, the command line's overrides, and the checks on both halves."""

import copy
import difflib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import hjson
from pydantic import BaseModel, ValidationError

from minbert_fast.data.text import read_text
from minbert_fast.errors import InputError, option
from minbert_fast.settings.default_recipe import DEFAULT_CONFIG, LATEST, RECIPES, as_of
from minbert_fast.settings.schema import Settings, Stage
from minbert_fast.settings.task import TaskSettings

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTIONS = (
    *("bf16", "fp16", "zero_optimization", "optimizer", "scheduler", "data_types", "checkpoint"),
    *("tensorboard", "csv_monitor", "wandb", "comet", "comms_logger", "flops_profiler"),
)
# DeepSpeed accepts any top-level key, so a misspelt one would do nothing and say nothing.
_DEEPSPEED_KEYS = (
    *BATCH_KEYS,
    *_SECTIONS,
    *("gradient_clipping", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)


@dataclass(frozen=True)
class Config:
    settings: Settings
    deepspeed: dict[str, Any]  # With all three batch sizes. Only the scheduler keeps its "auto".
    default_recipe: int = LATEST
    is_default: bool = False  # Whether the user named no config.

    @property
    def batch_size(self) -> int:
        return self.deepspeed["train_batch_size"]

    @property
    def accumulation(self) -> int:
        return self.deepspeed["gradient_accumulation_steps"]


def load_config(
    path: Path | Mapping[str, Any] | None,
    assignments: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    ranks: int = 1,
    task_flags: tuple[str, Mapping[str, Any]] = ("", {}),
    default_recipe: int | None = None,
    reading_flags: Mapping[str, Any] | None = None,
) -> Config:
    """`assignments` are --set's KEY=VALUE. `flags` are minbert settings, and `task_flags` a task's
    name and its settings, where not None. `default_recipe` is a resumed run's version of it.
    `reading_flags` are settings of that task, or of every task where no flag describes one."""
    recipe = default_recipe or LATEST
    if path is None:
        # The recipe gives way to DeepSpeed's optimizer section too.
        raw, defaults = copy.deepcopy(DEFAULT_CONFIG), RECIPES[recipe]
    elif isinstance(path, Path):
        raw, defaults = _read_with_parents(path, (), recipe), {}
    else:
        raw, defaults = _with_parents(json.loads(as_setting(path)), Path(), (), recipe), {}
    for assignment in assignments:
        _assign(raw, assignment)
    own = _section(raw, "minbert") | _given(flags or {})
    if described := _given(task_flags[1]):
        own = _merged(own, {"tasks": {task_flags[0]: described}})
    raw.pop("minbert", None)
    for key in raw:
        if key not in _DEEPSPEED_KEYS:
            known = [*_DEEPSPEED_KEYS, *(f"minbert.{name}" for name in Settings.model_fields)]
            raise InputError(f"{key}: unknown or unsupported setting{_hint(key, known)}")
    for key in _SECTIONS:
        _section(raw, key)
    for key, value in _section(_section(raw, "scheduler"), "params").items():
        if value == "auto" and key not in automatic_schedule(1.0, 0.0, 1):
            raise InputError(f'scheduler.params.{key} cannot be "auto"; give a number')
    deepspeed = _without_auto(raw) | {key: raw[key] for key in raw.keys() & {"scheduler"}}
    own = defaults | _optimizer_settings(deepspeed.pop("optimizer", {})) | own
    try:
        settings = Settings.model_validate(own)
        if reading := _given(reading_flags or {}):
            is_named = described or task_flags[0] in settings.active_tasks
            names = [task_flags[0]] if is_named else settings.active_tasks
            own = _merged(own, {"tasks": dict.fromkeys(names, reading)})
            settings = Settings.model_validate(own)
    except ValidationError as error:
        raise InputError(describe_invalid(error, "minbert")) from None
    clipping = deepspeed.setdefault("gradient_clipping", 1.0)
    if type(clipping) not in (int, float) or not clipping >= 0:
        raise InputError(f"gradient_clipping is {clipping!r}; expected a number, 0 for no clipping")
    return Config(settings, deepspeed | _batch_sizes(deepspeed, ranks), recipe, path is None)


def as_setting(value: Any) -> str:
    """A value from a program, as JSON."""

    def plain(other: Any) -> Any:
        if isinstance(other, PathLike):
            return fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "tolist"):  # NumPy's numbers and arrays.
            return other.tolist()
        raise InputError(f"a setting cannot be {other!r:.60}; it takes what JSON can hold")

    return json.dumps(value, default=plain)


def automatic_schedule(lr: float, warmup: float, steps: int) -> dict[str, float]:
    """What "auto" stands for in a scheduler's params, as in transformers."""
    return {
        "warmup_min_lr": 0,
        "warmup_max_lr": lr,
        "warmup_num_steps": max(1, round(warmup * steps)),
        "total_num_steps": steps,
    }


def describe_invalid(error: ValidationError, section: str) -> str:
    """pydantic's first complaint, as one line."""
    first = error.errors()[0]
    place = [str(part) for part in first["loc"] if part != "[key]"]
    path = ".".join([section, *place])
    if first["type"] == "extra_forbidden":
        owners: dict[str, type[BaseModel]] = {"tasks": TaskSettings, "stages": Stage}
        owner = owners.get(place[0], Settings)
        known = owner.model_fields if section == "minbert" else ()
        return f"{path}: unknown setting{_hint(place[-1], known)}"
    if first["type"] == "value_error":
        return f"{path}: {first['msg'].removeprefix('Value error, ')}"
    if first["type"] in ("too_long", "too_short"):
        return f"{path}: {first['msg']}"
    if first["type"] == "missing":
        return f"{path} is missing"
    return f"{path} is {json.dumps(first['input'], default=str)}: {first['msg']}"


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def _hint(name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [key for key in known if key.endswith(f".{name}")] or difflib.get_close_matches(
        name, known
    )
    return f"; did you mean {close[0]}?" if close else ""


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise InputError(f"{key} is {json.dumps(section)}; expected a section of settings")
    return section


def _read_with_parents(path: Path, children: tuple[Path, ...], recipe: int) -> dict[str, Any]:
    text = read_text(path)
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, through minbert.extends")
    try:
        # The dialect that DeepSpeed reads: JSON, with comments and trailing commas allowed.
        config = hjson.loads(text, object_pairs_hook=_unique_keys)
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold one JSON object")
    return _with_parents(config, path.parent, (*children, path.resolve()), recipe)


def _with_parents(
    config: dict[str, Any], folder: Path, children: tuple[Path, ...], recipe: int
) -> dict[str, Any]:
    parent = _section(config, "minbert").pop("extends", None)
    if parent is None:
        return as_of(recipe, config)
    inherited = _read_with_parents(folder / str(parent), children, recipe)
    # Published scores belong to one system, not to its variants.
    _section(inherited, "minbert").pop("reported", None)
    return _merged(inherited, config)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} appears twice")
    return dict(pairs)


def _merged(parent: Any, child: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return parent | {key: _merged(parent.get(key), value) for key, value in child.items()}


def _assign(config: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    keys: list[Any] = path.strip().split(".")
    if not equals or not all(keys):
        raise InputError(f"--set takes KEY=VALUE, such as minbert.seed=1; got {assignment}")
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        value = text
    node: Any = config
    for depth, key in enumerate(keys):
        if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
            key = int(key)
        elif not isinstance(node, dict):
            holder = ".".join(keys[:depth])
            raise InputError(f"{option('set')} {path}: {holder} has no entry {key}")
        if depth == len(keys) - 1:
            node[key] = value
        else:
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            node = node[key]


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value != "auto"
    }


def _optimizer_settings(section: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's optimizer section, as minbert settings."""
    if not section:
        return {}
    params = dict(_section(section, "params"))
    # DeepSpeed's "Adam" is AdamW too, unless adam_w_mode is off.
    decoupled = params.pop("adam_w_mode", True)
    if str(section.get("type")).lower() not in ("adam", "adamw") or not decoupled:
        raise InputError(f"optimizer.type is {section.get('type')}; only AdamW is supported")
    for key in params.keys() - {"lr", "betas", "eps", "weight_decay"}:
        raise InputError(f"optimizer.params.{key}: unknown or unsupported setting")
    return params


def _batch_sizes(config: dict[str, Any], ranks: int) -> dict[str, int]:
    for key in BATCH_KEYS:
        if key in config and (type(config[key]) is not int or config[key] < 1):
            raise InputError(f"{key} is {json.dumps(config[key])}; expected a whole number above 0")
    total, micro, accumulation = (config.get(key) for key in BATCH_KEYS)
    if total is None:
        total = micro * ranks * (accumulation or 1) if micro else DEFAULT_CONFIG[BATCH_KEYS[0]]
    accumulation = accumulation or (max(1, total // (micro * ranks)) if micro else 1)
    micro = micro or max(1, total // (accumulation * ranks))
    if total != micro * accumulation * ranks:
        raise InputError(
            f"train_batch_size {total} is not train_micro_batch_size_per_gpu {micro} x {ranks} "
            f"rank(s) x gradient_accumulation_steps {accumulation}; change one so that it is"
        )
    return dict(zip(BATCH_KEYS, (total, micro, accumulation), strict=True))
