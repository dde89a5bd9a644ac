"""Completes a run's settings from its data and its model. What the user has set always stays.

A run in progress resumes only if these rules choose as they did, so see `RECIPES` before a change.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minbert_fast.errors import InputError, counted, option
from minbert_fast.families import of_config
from minbert_fast.families.family import Classifier
from minbert_fast.kinds.kind import Task
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.settings.loading import Config
from minbert_fast.settings.schema import Settings
from minbert_fast.settings.task import TaskSettings
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.start import Start

# The passes over a file of up to so many rows. A larger one gets one pass.
_EPOCHS = {1000: 5, 3000: 3, 20_000: 2}
_FEWEST_STEPS, _MOST_EPOCHS = 60, 20
_FEW_A_CLASS = 50  # With no more examples than this, a tenth of them is missed.
_SMALL_FILE = 1000
_RATE_AT_12_LAYERS, _DECAY_AT_12_LAYERS = 1e-4, 0.9
_MANY_CLASSES = 10  # To set so many apart, the vectors must move further.
_CURVE_EXAMPLES, _PATIENCE = 2000, 3
_FEWEST_POINTS, _MOST_POINTS = 2, 6
_TRAINED_FOR_EACH_SCORED = 2  # Examples. That keeps the dev curve to about a sixth of the work.
_TOO_FEW_STEPS = 100  # For a random head.
_SHOWN_OF_A_TASK = (
    "head",
    "pooling",
    "hidden_layers",
    "hidden_activation",
    "threshold",
    "mined_negatives",
)


@dataclass(frozen=True)
class Facts:
    """Of the starting model."""

    layers: int
    sentence: SentenceModules | None
    classifier: Classifier = field(default_factory=Classifier)

    @classmethod
    def of(cls, config: Any, sentence: SentenceModules | None) -> "Facts":
        stock = of_config(config).classifier(config)
        return cls(config.num_hidden_layers, sentence, stock or Classifier())


def completed(config: Config, corpus: Corpus, start: Start, model: Facts) -> Config:
    """Each task of `corpus` gets its metric, too."""
    settings = config.settings
    _check_run_metric(settings, corpus)
    tasks = {}
    for name, given in settings.active_tasks.items():
        chosen = _completed_task(settings, given, corpus, corpus.tasks[name], start, model)
        corpus.tasks[name] = replace(corpus.tasks[name], metric_name=chosen.metric or "")
        if chosen != given:
            tasks[name] = chosen
    settings = settings.model_copy(update={"tasks": settings.tasks | tasks})
    if settings.recipe == "auto":
        fitted = _fitted(config, corpus, start, model)
        unset = {key: x for key, x in fitted.items() if key not in settings.model_fields_set}
        settings = settings.model_copy(update=unset)
    if problem := settings.problem(corpus.tasks):
        raise InputError(f"minbert: {problem}")
    return replace(config, settings=settings)


def _check_run_metric(settings: Settings, corpus: Corpus) -> None:
    known = dict.fromkeys(x.name for task in corpus.tasks.values() for x in task.kind.metrics)
    if settings.metric is not None and settings.metric not in known:
        raise InputError(
            f"{option('metric', settings.metric)} is not a score of this run, whose scores are "
            f"{', '.join(known)}"
        )


def _completed_task(
    settings: Settings, chosen: TaskSettings, corpus: Corpus, task: Task, start: Start, model: Facts
) -> TaskSettings:
    is_auto, kept = settings.recipe == "auto", start.kept.get(task.name)
    if kept:
        chosen = chosen.with_defaults(kept.settings)
    elif is_auto:
        choices = replace(
            chosen.choices(),
            has_sentence_modules=model.sentence is not None,
            classifier=model.classifier,
        )
        examples = len(corpus.train[task.name])
        chosen = chosen.with_defaults(task.kind.head_class().automatic(task, choices, examples))

    known = [metric.name for metric in task.kind.metrics]
    suited = task.kind.suited_metric(corpus.train[task.name].labels) if is_auto else None
    if metric := (settings.metric if settings.metric in known else suited):
        chosen = chosen.with_defaults({"metric": metric})
    if chosen.metric is not None and chosen.metric not in known:
        raise InputError(
            f"minbert.tasks.{task.name}.metric is {chosen.metric}; expected {', '.join(known)}"
        )

    # No threshold changes the AUC, so it goes by what would have counted.
    goal = suited if chosen.metric == "auc" else chosen.metric
    if (spec := chosen.head_spec(task, width=1)).takes_a_threshold:
        is_an_f1 = goal in ("f1", "macro_f1", "micro_f1")
        threshold = goal if is_an_f1 else spec.usual_threshold or (kept and kept.threshold)
        chosen = chosen.with_defaults({"threshold": threshold} if threshold else {})
    return chosen


def _fitted(config: Config, corpus: Corpus, start: Start, model: Facts) -> dict[str, Any]:
    settings, given = config.settings, config.settings.model_fields_set
    sizes = _sizes(corpus)
    epoch = sum(math.ceil(size / config.batch_size) for size in sizes)
    heads = [task.kind.head_class() for task in corpus.tasks.values()]
    epochs = next((passes for limit, passes in _EPOCHS.items() if sum(sizes) <= limit), 1)
    epochs *= min(head.passes for head in heads)
    epochs = min(max(epochs, math.ceil(_FEWEST_STEPS / epoch)), _MOST_EPOCHS)
    is_one_stage = len(settings.stages) == 1
    fitted: dict[str, Any] = {
        "epochs": float(epochs),
        "lr": min(_rate(corpus, start, model.layers), *(head.highest_rate for head in heads)),
        # In a deeper model, the lowest layers keep the same share of the rate.
        "layer_lr_decay": round(_DECAY_AT_12_LAYERS ** min(1, 12 / model.layers), 3),
        "keep_best": True,
        "curve_examples": _CURVE_EXAMPLES,
        "fit_heads": settings.stages[0].objective == "tasks"
        and any(head.fits_frozen_vectors for head in heads),
        "refit": any(_misses_a_tenth(corpus, name) for name in corpus.set_aside),
    }
    if model.sentence:
        fitted["max_length"] = model.sentence.layout.max_length
    if is_one_stage and not settings.max_tokens:
        stage = settings.stages[0]
        stated = [x.epochs for x in (stage, settings) if "epochs" in x.model_fields_set]
        steps = settings.max_steps or max(1, round([*stated, epochs][0] * epoch))
        fitted["eval_every"] = math.ceil(steps / _points(config, corpus, steps))
        may_stop = "keep_best" not in given or settings.keep_best
        if may_stop and not (stated or settings.max_steps or settings.eval_every == 0):
            fitted["patience"] = _PATIENCE
    return fitted


def _sizes(corpus: Corpus) -> list[int]:
    return [task.kind.size(corpus.train[name]) for name, task in corpus.tasks.items()]


def _rate(corpus: Corpus, start: Start, layers: int) -> float:
    rate = _RATE_AT_12_LAYERS * min(1, 12 / layers) ** 2
    if start.kept:  # It has less to learn, and more to lose.
        return rate / 2
    has_much_to_learn = all(
        _classes(corpus, name) >= _MANY_CLASSES or task.kind.head_class().doubles_the_rate
        for name, task in corpus.tasks.items()
    )
    return 2 * rate if has_much_to_learn else rate


def _points(config: Config, corpus: Corpus, steps: int) -> int:
    """Of the dev curve."""
    scored = sum(
        corpus.tasks[name].kind.size(dev.first(_CURVE_EXAMPLES)) + len(dev.documents or ())
        for name, dev in corpus.dev.items()
    )
    affordable = steps * config.batch_size // (_TRAINED_FOR_EACH_SCORED * scored)
    # A pass over a corpus can take as long as all the steps.
    fewest = 1 if any(dev.documents for dev in corpus.dev.values()) else _FEWEST_POINTS
    return min(max(affordable, fewest), _MOST_POINTS)


def _misses_a_tenth(corpus: Corpus, task: str) -> bool:
    if not corpus.tasks[task].kind.head_class().fits_frozen_vectors:
        return False
    return len(corpus.train[task]) <= max(_SMALL_FILE, _FEW_A_CLASS * _classes(corpus, task))


def _classes(corpus: Corpus, task: str) -> int:
    strata = corpus.tasks[task].kind.strata(corpus.train[task].labels)
    return 0 if strata is None else len(np.unique(strata))


def notes(settings: Settings, corpus: Corpus, start: Start, layers: int, steps: int) -> list[str]:
    """What the run has chosen, in the words of its settings."""
    if settings.recipe == "fixed":
        has_new_head = any(
            x.train and name not in start.kept for name, x in settings.active_tasks.items()
        )
        is_set = settings.max_steps or settings.max_tokens or settings.fit_heads
        if start.keeps_parts and has_new_head and not is_set and steps < _TOO_FEW_STEPS:
            return [
                f"This config gives {counted(steps, 'step')}, which is few for a new head. A run "
                f"without {option('config')} fits its recipe to the data"
            ]
        return []
    limits = [key for key in ("max_steps", "max_tokens") if getattr(settings, key)] or ["epochs"]
    keys = *limits, "lr", "layer_lr_decay", "eval_every", "patience", "fit_heads", "refit"
    rows, depth = sum(_sizes(corpus)), counted(layers, "layer")
    said = [f"The recipe for {rows:,} examples and {depth}: {', '.join(_listed(settings, keys))}"]
    for name, chosen in settings.active_tasks.items():
        own = _listed(chosen, filter(chosen.states, _SHOWN_OF_A_TASK))
        metric = f"metric {corpus.tasks[name].metric.name}"
        said.append(f"The recipe for {name}: {', '.join([metric, *own])}")
    return said


def _listed(section: Any, keys: Iterable[str]) -> list[str]:
    def spelt(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    values = {key: getattr(section, key) for key in keys}
    return [f"{key} {spelt(x)}" for key, x in values.items() if x is not None]
