"""The config of a run without --config. A test keeps configs/ds.json the same, but for ZeRO."""

from typing import Any

# The `minbert` section, by version. An earlier one stays, as a run resumes as it started.
RECIPES: dict[int, dict[str, Any]] = {
    1: {},
    2: {
        "version": 1,
        "epochs": 1,
        "lr": 1e-4,
        "layer_lr_decay": 0.9,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "sampling": "annealed",
        "keep_best": True,
        "curve_examples": 2000,
        "checkpoint_every": 500,
    },
}
LATEST = max(RECIPES)

DEFAULT_CONFIG: dict[str, Any] = {
    "train_batch_size": 32,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": "auto"},
    "tensorboard": {"enabled": True},
    "minbert": RECIPES[LATEST],
}


def as_of(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """`config`, with the default recipe of that version if it holds the latest."""
    if config.get("minbert") == RECIPES[LATEST]:
        return config | {"minbert": dict(RECIPES[version])}
    return config
