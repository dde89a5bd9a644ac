"""What a resumed run must have in common with the one that saved."""

import json
from dataclasses import dataclass
from typing import Any

from minbert_fast.settings.loading import Config
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.engine import Setup

# No weight depends on these. Data is compared by content.
_FREE_SETTINGS = {
    *("data", "checkpoint_every", "keep_checkpoints", "eval_every", "curve_examples", "reported"),
    *(
        "activation_checkpointing",
        "graph_replay",
        "stages",
        "tasks",
        "precision",
        "trust_remote_code",
    ),
}
_FREE_IN_A_TASK = {
    *("train", "dev", "text", "label", "no_header", "encoding", "ignore_label", "max_dev_examples"),
}
_BINDING_KEYS = ("train_batch_size", "gradient_clipping", "scheduler")


@dataclass(frozen=True)
class Identity:
    """By the names that users know."""

    binding: dict[str, Any]
    layout: dict[str, int]  # How a batch is shared out. It decides only dropout and rounding.
    default_recipe: int
    needs_deepspeed: bool

    @classmethod
    def of(
        cls, config: Config, corpus: Corpus, engine: Setup, ranks: int, needs_deepspeed: bool
    ) -> "Identity":
        settings = config.settings
        own = settings.model_dump(mode="json", exclude=_FREE_SETTINGS)
        own["tasks"] = {
            name: task.model_dump(mode="json", exclude=_FREE_IN_A_TASK)
            for name, task in settings.active_tasks.items()
        }
        stages = settings.resolved_stages(corpus.tasks)
        own["stages"] = dict(enumerate(stage.model_dump(mode="json") for stage in stages))
        binding: dict[str, Any] = {"the precision": engine.precision, "minbert": own}
        binding |= {key: config.deepspeed.get(key) for key in _BINDING_KEYS}
        data = {f"the training data of {name}": x for name, x in corpus.fingerprints().items()}
        layout = {
            "the number of ranks": ranks,
            "zero_optimization.stage": engine.zero_stage,
            "gradient_accumulation_steps": config.accumulation,
        }
        binding = _flattened(binding) | data | {"the number of stages": len(stages)}
        return cls(binding, layout, config.default_recipe, needs_deepspeed)

    def difference(self, saved: dict[str, Any]) -> str | None:
        """The saved keys decide, so a setting that a later release adds does not bar a resume."""
        for key, value in saved.items():
            if (now := (self.binding | self.layout).get(key)) != value:
                return f"{key} was {json.dumps(value)}, and is now {json.dumps(now)}"
        return None


def _flattened(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        name = f"{prefix}{key}"
        # A section counts as a value too, so that adding or dropping one is seen.
        flat |= (
            {name: "set"} | _flattened(value, f"{name}.")
            if isinstance(value, dict)
            else {name: value}
        )
    return flat
