"""Writes what a finished run leaves: the model, its metrics, its dev predictions and its page."""

import shutil
from pathlib import Path
from typing import Any

from minbert_fast.kinds import baseline, metrics
from minbert_fast.kinds.kind import Predictions
from minbert_fast.process import peak_host_memory_gib
from minbert_fast.report import run_files
from minbert_fast.storing import staged, writing
from minbert_fast.training.job import Job
from minbert_fast.training.storage.checkpoints import Progress, require_finite


def write_results(
    job: Job, progress: Progress, resumed_from: int, outcomes: metrics.Outcomes
) -> dict[str, Any]:
    require_finite(job.model.state_dict(), job.checkpoints.way_on)
    with writing(job.output, job.checkpoints.way_on):
        return _write(job, progress, resumed_from, outcomes)


def _write(
    job: Job, progress: Progress, resumed_from: int, outcomes: metrics.Outcomes
) -> dict[str, Any]:
    # Imported here, as transformers and matplotlib would slow every refusal of a bad command.
    from minbert_fast.model.saving import save_model
    from minbert_fast.report.page import write_page

    tasks, intervals = job.corpus.tasks, metrics.intervals(outcomes)
    scores = {name: baseline.scores_of(tasks[name], each) for name, each in outcomes.items()}
    constants, warnings = {}, []
    for name, outcome in outcomes.items():
        task, train_labels = tasks[name], job.corpus.train[name].labels
        own, theirs = scores[name][task.metric.name], task.metric.worst
        if constant := baseline.best_constant(task, train_labels, outcome.labels):
            constants[name], theirs = constant, constant["scores"][task.metric.name]
        if warning := baseline.warning(task, own, intervals[name], theirs):
            warnings.append(warning)

    with staged(final := job.output / "model", job.checkpoints.way_on) as partial:
        origin = _origin(job, scores, constants)
        save_model(partial, job.model, job.tokeniser.tokenizer, job.tokeniser.max_length, origin)
        shutil.rmtree(final, ignore_errors=True)

    dev: dict[str, Any] = {
        name: scores[name] | job.model.specs[name].decision | {"examples": len(outcome)}
        for name, outcome in outcomes.items()
    }
    results = {
        "dev": dev | {"overall": metrics.scores(outcomes)["overall"]},
        "intervals": intervals,
        "constant": constants,
        "warnings": warnings,
        "train": {
            "steps": progress.step,
            "model_step": progress.model_step,
            "tokens": progress.tokens,
            "tokens_per_second": progress.tokens / progress.seconds,
            "seconds": progress.seconds,
            "resumed_from": resumed_from,
            "skipped_steps": progress.skipped_steps,
            "engine": job.setup.name,
            "zero_stage": job.setup.zero_stage,
            "backend": job.kernels.name,
            "precision": job.setup.precision,
            "device": job.ranks.device.type,
            "ranks": job.ranks.count,
            "batch_size": job.config.batch_size,
            "peak_host_memory_gib": peak_host_memory_gib(),
        },
        "settings": job.config.settings.model_dump(mode="json", exclude={"stages"})
        | {"stages": [plan.stage.model_dump(mode="json") for plan in job.plans]},
    }
    history = {
        "notes": warnings + job.corpus.notes,
        "tasks": [task.stored() for task in job.corpus.tasks.values()],
        "stage_ends": [min(plan.steps.stop, progress.step) for plan in job.plans],
        "train_labels": {
            name: task.kind.tally(job.corpus.train[name].labels)
            for name, task in job.corpus.tasks.items()
        },
        "steps": progress.steps,
        "dev_curve": progress.dev_curve,
    }
    predictions = {
        task: Predictions(job.corpus.tasks[task], list(job.corpus.dev[task].rows()), each)
        for task, each in outcomes.items()
    }
    run_files.write_run(job.output, results, history, predictions)
    write_page(job.output)
    return results


def _origin(job: Job, scores: dict[str, Any], constants: dict[str, Any]) -> dict[str, Any]:
    """For an export's model card. It may be published, so it names no path."""
    base, corpus = Path(job.config.settings.model).expanduser(), job.corpus
    tasks = {
        name: {
            "train_examples": len(corpus.train[name]),
            "dev_examples": len(corpus.dev[name]),
            "learnt_dev_too": name in job.head_fits.learnt_dev,
            "labels": task.kind.describe(corpus.train[name].labels),
            "scores": scores[name],
            "constant": constants.get(name, {}).get("scores"),
        }
        for name, task in corpus.tasks.items()
    }
    name = base.resolve().name if base.is_dir() else job.config.settings.model
    return {"base_model": name, "is_from_the_hub": not base.is_dir(), "tasks": tasks}
