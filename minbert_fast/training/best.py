"""Keeps the weights of the dev curve's best point, and tells when the curve has stopped rising."""

from torch import Tensor

from minbert_fast.kinds.metrics import Outcomes
from minbert_fast.training.engines.engine import Engine
from minbert_fast.training.job import Job
from minbert_fast.training.storage.checkpoints import Progress


class BestPoint:
    """Only the last stage takes part: an earlier one may train no head, or only some."""

    def __init__(self, job: Job, progress: Progress) -> None:
        settings = job.config.settings
        self._progress, self._patience = progress, settings.patience
        self._is_on = settings.keep_best or settings.patience is not None
        # A random head is no rival, and neither is one that an earlier stage is still to train.
        self.counts_the_start = (
            self._is_on and job.head_fits.has_trained_head and len(job.plans) == 1
        )
        self._steps, self._tasks = job.plans[-1].steps, list(job.corpus.tasks)
        self.weights: list[Tensor] = []  # This rank's shards.
        self.outcomes: Outcomes | None = None  # Of the best point. A checkpoint has none.
        examples = job.corpus.dev_fingerprint(job.evaluator.rows(settings.curve_examples))
        if progress.best_step is not None and progress.curve_fingerprint != examples:
            job.corpus.notes.append(
                f"Step {progress.best_step} was the best on other dev examples, so the search for "
                "the best starts again"
            )
            progress.best_step = None
        progress.curve_fingerprint = examples

    @property
    def is_out_of_patience(self) -> bool:
        best = self._progress.best_step
        if best is None or self._patience is None:
            return False
        trained = [int(point["step"]) for point in self._progress.dev_curve if point["step"]]
        if best == 0 and trained:
            # While the rate is high, dev often dips below a good start, and then rises past it.
            best = max(trained, key=lambda step: self._merit(step)[0])
        return sum(step > best for step in trained) >= self._patience

    def consider(self, engine: Engine, outcomes: Outcomes) -> None:
        """Call after each new point. Every rank has the same scores, and so decides alike."""
        step, best = self._progress.step, self._progress.best_step
        if not self._is_on or (step <= self._steps.start and not self.counts_the_start):
            return
        if best is None or self._merit(step) > self._merit(best):
            self._progress.best_step, self.outcomes = step, outcomes
            self.weights.clear()  # Or two copies would be in memory.
            self.weights = engine.state.copy_of_weights()

    def _merit(self, step: int) -> tuple[float, float]:
        """Accuracy often ties on a small dev file; the lower loss then wins."""
        point = next(point for point in self._progress.dev_curve if point["step"] == step)
        return point["overall"], -sum(point[f"{task}_loss"] for task in self._tasks)
