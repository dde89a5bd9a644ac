"""The training loop: stages, steps, dev curves and checkpoints."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.examples import Examples
from minbert_fast.encoder import graphs
from minbert_fast.errors import InputError, option
from minbert_fast.kinds import metrics
from minbert_fast.model.multitask import ENCODER, module_of
from minbert_fast.ops import backend
from minbert_fast.progress import Bar, Display
from minbert_fast.report.scores import all_scores
from minbert_fast.storing import writing
from minbert_fast.training.best import BestPoint
from minbert_fast.training.engines.engine import PRECISIONS, Engine
from minbert_fast.training.job import Job
from minbert_fast.training.plan import StagePlan
from minbert_fast.training.ranks import is_lost_contact
from minbert_fast.training.results import write_results
from minbert_fast.training.stepping import Source, Stepper
from minbert_fast.training.stopping import Stopped, StopRequests
from minbert_fast.training.storage.checkpoints import Progress

# fp16's loss scale takes a skipped step for each halving.
_SKIPS_IN_A_ROW = {"fp16": 20, "bf16": 5, "fp32": 5, "int8": 5}


class Trainer:
    def __init__(self, job: Job, stop_requests: StopRequests | None = None) -> None:
        self.job, self.settings = job, job.config.settings
        self.stop_requests = stop_requests or StopRequests()
        self.progress = job.resumed.progress if job.resumed else Progress()
        self.best = BestPoint(job, self.progress)
        self.resumed_from = self.saved_step = self.progress.step
        self.total_steps = job.plans[-1].steps.stop
        self.display = Display(visible=job.ranks.is_first)
        self.stepper = Stepper(
            job.ranks,
            self.settings.seed,
            job.config.accumulation,
            job.splits_long_batches,
            job.may_split_batches,
        )
        self.skips_in_a_row = 0
        self.softened: dict[str, Tensor] = {}  # Weights that the first step starts from.
        every = self.settings.eval_every
        self.eval_every = max(50, math.ceil(self.total_steps / 8)) if every is None else every

    def run(self) -> dict[str, Any]:
        """Trains, evaluates and writes the run. Returns its metrics."""
        job = self.job
        self._introduce()
        with self.stop_requests.listening():
            try:
                self._fit_heads()
                outcomes = self._train()
                self._refit_heads()
            except OSError:  # The monitors write too.
                with writing(job.output, job.checkpoints.way_on):
                    raise
            except RuntimeError as error:
                if job.ranks.count == 1 or not is_lost_contact(error):
                    raise
                way_on = job.checkpoints.way_on
                raise InputError(
                    f"lost contact with another rank, whose output says why{way_on}"
                ) from None
            write = partial(write_results, job, self.progress, self.resumed_from, outcomes)
            results = job.ranks.on_first(write)
        self.display.say(f"Dev: {_format(metrics.scores(outcomes))}")
        for line in [*(f"{x}: {all_scores(results, x)}" for x in outcomes), *results["warnings"]]:
            self.display.say(line)
        self.display.say(f"Wrote {job.output}: model/, metrics.json and report.html")
        return results

    def _fit_heads(self) -> None:
        if not self.job.resumed and (samples := self.job.head_fits.samples()):
            with self._encoding(samples, may_stop=True) as after_batch:
                self.softened = self.job.head_fits.fit_first(samples, after_batch)

    def _refit_heads(self) -> None:
        if files := self.job.head_fits.whole_files(self.progress.model_step):
            # With no engine left, nothing more can be saved.
            with self._encoding(files, self.saved_step == self.progress.step) as after_batch:
                self.job.head_fits.refit(files, self.progress.model_step, after_batch)
        for name in sorted(self.job.corpus.set_aside - files.keys()) if self.settings.refit else ():
            self._note(f"{name}'s head is left as dev chose it, so it has not learnt dev's rows")
        for name, examples in files.items():
            self._note(
                f"{name}'s head was then fitted to all {len(examples):,} examples, dev's too. The "
                "dev scores are from before that"
            )

    @contextmanager
    def _encoding(
        self, files: dict[str, Examples], may_stop: bool
    ) -> Iterator[Callable[[int], None]]:
        with self.display.bar("frozen vectors", sum(map(len, files.values()))) as bar:

            def after_batch(examples: int) -> None:
                if may_stop:
                    self._stop_if_asked(None)
                bar.advance(examples)

            yield after_batch

    def _train(self) -> metrics.Outcomes:
        job = self.job
        with self.display.bar("train", self.total_steps, self.resumed_from) as bar:
            for plan in job.plans:
                if plan.steps.stop < self.resumed_from:
                    continue
                with closing(self.start_engine(plan)) as engine:
                    if job.resumed and plan.steps.start < self.resumed_from:
                        job.resumed.load_optimizer(engine)
                    if (
                        job.resumed
                        and plan is job.plans[-1]
                        and self.progress.best_step is not None
                    ):
                        self.best.weights = job.resumed.best_weights(engine)
                    self._train_stage(engine, plan, bar)
                    if plan is job.plans[-1]:
                        outcomes = self._conclude(engine)
                        self.best.weights.clear()
                    engine.hand_back()
                # An engine is full of reference cycles, and the next must not join it in memory.
                del engine
                gc.collect()
        return outcomes

    def start_engine(self, plan: StagePlan) -> Engine:
        return self.job.setup.start(self.job.model, plan.terms(self.settings), self.job.ranks)

    def _introduce(self) -> None:
        job, optimizer = self.job, str(self.settings.optimizer)
        for note in job.corpus.notes:
            self.display.say(note)
        if optimizer == "fused":
            device = torch.device("cpu") if job.setup.offloads_optimizer else job.ranks.device
            optimizer = "FusedAdamW ({}: {})".format(
                *backend.choose_optimizer(device, torch.float32)
            )
        precision = f"{job.setup.precision} autocast" if job.setup.autocast else job.setup.precision
        self.display.say(
            f"{self.settings.model}, {self.total_steps} steps of {job.config.batch_size} on "
            f"{job.ranks.count} {job.ranks.device.type} rank(s), {job.setup}, {precision}; "
            f"back end: {job.kernels.name} ({job.kernels.detail}); optimizer: {optimizer}"
            + ("; graph replay" if self._replays else "")
        )
        if job.precision_reason:
            self.display.say(job.precision_reason)
        if self.resumed_from:
            self.display.say(f"Resuming after step {self.resumed_from}")

    @property
    def _replays(self) -> bool:
        job = self.job
        if (
            job.model.stock_reason
            or job.setup.zero_stage == 3
            or self.settings.activation_checkpointing
        ):
            return False
        return graphs.is_on(job.model.bert, job.ranks.device, PRECISIONS[job.setup.precision])

    def _train_stage(self, engine: Engine, plan: StagePlan, bar: Bar) -> None:
        progress, checkpoint_every = self.progress, self.settings.checkpoint_every
        self._follow_dev_curve(engine)  # A stop may have come between a step and its point.
        self._soften_heads(engine)
        for step, source, rows in plan.batches():
            if step < progress.step:
                continue
            if self._is_over:
                return
            loss = self.step(engine, plan, step, source, rows)
            self._stop_if_asked(engine)
            rate = progress.tokens / progress.seconds
            bar.advance(1, f"{source.objective.name} loss {loss:.3f}  {rate:,.0f} tokens/s")
            self._follow_dev_curve(engine)
            if checkpoint_every and (progress.step % checkpoint_every == 0 or self._is_over):
                self._save(engine)

    def _soften_heads(self, engine: Engine) -> None:
        """After the start is scored."""
        state, softened, self.softened = engine.state, self.softened, {}
        trained = [(name, x) for name, x in softened.items() if name in state.pieces]
        if trained and self._trains_the_encoder:
            state.fill(state.weights(), trained)
            engine.set_weights(state.weights())

    @property
    def _trains_the_encoder(self) -> bool:
        first = self.job.plans[0]
        return first.stage.lr > 0 and ENCODER in map(module_of, first.trainable)

    @property
    def _is_over(self) -> bool:
        return self.progress.step == self.total_steps or self.best.is_out_of_patience

    def step(
        self, engine: Engine, plan: StagePlan, step: int, source: Source, rows: np.ndarray
    ) -> float:
        started, progress, objective = time.perf_counter(), self.progress, source.objective
        result = self.stepper(engine, step, source, rows, plan.learning_rate(step))
        loss, tokens = result.loss / source.loss_weight, int(objective.lengths[rows].sum())
        values = {"loss": loss, "lr": result.lr, "grad_norm": result.grad_norm}
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        progress.step, progress.tokens = step + 1, progress.tokens + tokens
        progress.steps.append(
            {"step": step + 1, "task": objective.name, "tokens": tokens, **finite}
        )
        curves = {f"loss/{objective.name}": loss, "lr": result.lr, "grad_norm": result.grad_norm}
        engine.log(step + 1, curves)
        progress.seconds += time.perf_counter() - started
        self._count_skips(result.applied)
        return loss

    def _count_skips(self, applied: bool) -> None:
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1
        if applied:
            return
        self.progress.skipped_steps += 1
        self.display.say(f"Skipped step {self.progress.step}: its gradient is not finite")
        if self.skips_in_a_row == _SKIPS_IN_A_ROW[self.job.setup.precision]:
            raise InputError(
                f"stopped after {self.skips_in_a_row} steps in a row with a gradient that is not "
                f"finite; try a lower {option('lr')}"
            )

    def _follow_dev_curve(self, engine: Engine) -> None:
        step = self.progress.step
        is_due = step % self.eval_every == 0 if step and self.eval_every else False
        if (is_due or (step == 0 and self.best.counts_the_start)) and not self._is_over:
            self._score_curve_examples(engine)

    def _conclude(self, engine: Engine) -> metrics.Outcomes:
        """Leaves the engine with the weights to keep, and scores them on all dev examples."""
        progress = self.progress
        if progress.best_step is not None:
            self._score_curve_examples(engine)
        if progress.step < self.total_steps:
            self._note(
                f"Stopped early at step {progress.step} of {self.total_steps}: dev was no better "
                f"at {self.settings.patience} point(s) in a row"
            )
        if progress.model_step < progress.step:
            best = progress.best_step
            self._note(
                f"The model and its scores are of step {best}, best on dev"
                if best
                else "No step did better on dev than the start, so the model is that of step 0"
            )
            engine.set_weights(self.best.weights)
        outcomes, dev = self.best.outcomes, self.job.corpus.dev
        if outcomes and all(len(outcomes[task]) == len(dev[task]) for task in dev):
            outcomes = self.job.evaluator.with_best_thresholds(outcomes)
        else:
            outcomes = self._predict(engine)
        if not metrics.are_finite(outcomes):
            raise InputError(
                "training diverged: the model's outputs or losses on dev are not finite, so no "
                f"model was written; try a lower {option('lr')}"
            )
        if not self._has_point and progress.model_step == progress.step:
            # The curve's last point covers the same examples as the others.
            sampled = self.job.evaluator.rows(self.settings.curve_examples)
            self._add_point(engine, {task: outcomes[task].take(sampled[task]) for task in sampled})
        return outcomes

    @property
    def _has_point(self) -> bool:
        return any(point["step"] == self.progress.step for point in self.progress.dev_curve[-1:])

    def _score_curve_examples(self, engine: Engine) -> None:
        if self._has_point:
            return
        step, limit = self.progress.step, self.settings.curve_examples
        if not metrics.are_finite(outcomes := self._predict(engine, limit)):
            return self._note(f"Step {step} has no dev scores: the model's outputs are not finite")
        scores = self._add_point(engine, outcomes)
        self.best.consider(engine, outcomes)
        self.display.say(f"Step {step}, up to {limit} dev examples a task: {_format(scores)}")

    def _add_point(self, engine: Engine, outcomes: metrics.Outcomes) -> dict[str, float]:
        step, scores = self.progress.step, metrics.scores(outcomes)
        losses = {f"{task}_loss": float(each.losses.mean()) for task, each in outcomes.items()}
        self.progress.dev_curve.append({"step": step, **scores, **losses})
        engine.log(step, {f"dev/{name}": value for name, value in (scores | losses).items()})
        return scores

    def _predict(self, engine: Engine, limit: int | None = None) -> metrics.Outcomes:
        evaluator = self.job.evaluator
        with self.display.bar("dev", evaluator.work(limit)) as bar:

            def after_batch(examples: int) -> None:
                self._stop_if_asked(engine)
                bar.advance(examples)

            outcomes = evaluator(engine, self.progress.step, limit, after_batch)
            return evaluator.with_best_thresholds(outcomes)

    def _note(self, note: str) -> None:
        self.job.corpus.notes.append(note)
        self.display.say(note)

    def _save(self, engine: Engine) -> None:
        if self.saved_step != self.progress.step:
            self.job.checkpoints.save(engine, self.progress, self.best.weights)
            self.saved_step = self.progress.step

    def _stop_if_asked(self, engine: Engine | None) -> None:
        """Every rank comes here at the same points, so all stop after the same step."""
        if signal_number := self.job.ranks.largest(self.stop_requests.pending()):
            if engine:
                self._save(engine)
            with suppress(OSError):  # After a hang-up there is no terminal.
                self.display.say(
                    f"Stopped, and saved step {self.saved_step}. To go on, start it again with "
                    f"{option('resume', True)} and {option('output', str(self.job.output))}"
                )
            raise Stopped(signal_number)


def _format(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
