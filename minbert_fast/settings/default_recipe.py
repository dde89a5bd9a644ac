"""The config of a run without --config."""

from typing import Any

# The `minbert` section, by version. An earlier one stays, as a run resumes as it started.
RECIPES: dict[int, dict[str, Any]] = {
    1: {},
    # configs/ds.json holds this one.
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
    # training/recipe.py has its rules. A change to what they choose needs a new version too.
    3: {"recipe": "auto"},
}
LATEST = max(RECIPES)
# Runs from this version on keep their starting model's heads and sentence-transformers modules.
FIRST_TO_KEEP_HEADS = 3

DEFAULT_CONFIG: dict[str, Any] = {
    "train_batch_size": 32,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": "auto"},
    "tensorboard": {"enabled": True},
}


def as_of(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """A config file as it read under that version. Only configs/ds.json has ever changed."""
    if version == 1 and config.get("minbert") == RECIPES[2]:
        return config | {"minbert": {}}
    return config
