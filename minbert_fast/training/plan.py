"""Works out, before any training, what every stage trains and for how many steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np

from minbert_fast.data.examples import Examples
from minbert_fast.data.masking import Masker
from minbert_fast.data.sampling import SAMPLERS
from minbert_fast.data.tokens import Sequences
from minbert_fast.errors import InputError
from minbert_fast.kinds.head import Encoded, Model
from minbert_fast.kinds.retrieval.head import RetrievalHead
from minbert_fast.model.multitask import module_of
from minbert_fast.settings.loading import Config
from minbert_fast.settings.schema import Settings, Stage
from minbert_fast.settings.task import TaskSettings
from minbert_fast.training.contrasting import Contrasting
from minbert_fast.training.corpus import Corpus, text_ids
from minbert_fast.training.engines.engine import Terms
from minbert_fast.training.objectives import (
    BothOrders,
    MaskedWords,
    Objective,
    Pairs,
    Ranking,
    Supervised,
    WithRanking,
)
from minbert_fast.training.stepping import Source
from minbert_fast.training.tokeniser import RunTokeniser

_SAMPLED_STEPS = 2000  # For a first guess at the tokens of a step.

# From a task, its examples and a number, to so many negatives for each query.
Mining = Callable[[str, Examples, int], list[list[int]]]


@dataclass(frozen=True)
class StagePlan:
    stage: Stage
    sources: list[Source]
    trainable: list[str]
    batch_size: int
    seed: tuple[int, int]
    steps: range  # Counted over the whole run, from 0.

    def batches(self) -> Iterator[tuple[int, Source, np.ndarray]]:
        """Each step's number, source and rows."""
        order_rng, *rngs = np.random.default_rng(self.seed).spawn(1 + len(self.sources))
        sizes = np.array([len(source.objective.rows) for source in self.sources])
        weights = np.array([source.sampling_weight for source in self.sources])
        sampler = SAMPLERS[self.stage.sampling]
        passes = np.array([source.steps_a_pass(self.batch_size) for source in self.sources])
        examples = sizes * [source.objective.examples_a_row for source in self.sources]
        order = sampler(examples, passes, weights, len(self.steps), order_rng)
        streams = [
            source.batches(self.batch_size, rng)
            for source, rng in zip(self.sources, rngs, strict=True)
        ]
        for step, choice in zip(self.steps, order, strict=True):
            yield step, self.sources[choice], next(streams[choice])

    def terms(self, settings: Settings) -> Terms:
        return Terms(
            trainable=self.trainable,
            steps=self.steps,
            batch_size=self.batch_size,
            lr=self.stage.lr,
            warmup=self.stage.warmup,
            layer_lr_decay=self.stage.layer_lr_decay,
            weight_decay=self.stage.weight_decay,
            proximal_radius=self.stage.proximal_radius,
            betas=settings.betas,
            eps=settings.eps,
        )

    def learning_rate(self, step: int) -> float:
        """Rises over the warm-up and then decays. No step is wasted at a rate of zero."""
        done, total = step - self.steps.start, len(self.steps)
        warmup = round(self.stage.warmup * total)
        if done < warmup:
            return self.stage.lr * (done + 1) / (warmup + 1)
        progress = (done - warmup) / (total - warmup)
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.stage.lr * factors.get(self.stage.lr_decay, 1.0)


def plan_stages(
    config: Config, corpus: Corpus, model: Model, tokeniser: RunTokeniser, mine: Mining
) -> list[StagePlan]:
    settings, plans = config.settings, []
    builder = _SourceBuilder(config, corpus, model, tokeniser, mine)
    names = [name for name, _ in model.named_parameters()]
    for index, stage in enumerate(settings.resolved_stages(corpus.tasks)):
        sources, trainable = _what_trains(index, stage, builder.sources(stage), names, corpus.notes)
        epoch = sum(each.steps_a_pass(config.batch_size) for each in sources)
        steps = range(max(1, round(stage.epochs * epoch)))
        plans.append(
            StagePlan(stage, sources, trainable, config.batch_size, (settings.seed, index), steps)
        )
    total = settings.max_steps
    if settings.max_tokens is not None:
        total = _steps_within(settings.max_tokens, plans, total)
    laid_out = _laid_out(plans, total)
    if dropped := len(plans) - len(laid_out):
        limit = "max_steps" if total == settings.max_steps else "max_tokens"
        corpus.notes.append(f"{limit} leaves no step for the first {dropped} stage(s)")
    return laid_out


def _laid_out(plans: list[StagePlan], total: int | None) -> list[StagePlan]:
    """One after another, in `total` steps or at their own lengths."""
    lengths = [len(plan.steps) for plan in plans]
    if total is not None:
        lengths = share_steps(total, lengths)
    return [
        replace(plan, steps=range(end - length, end))
        for plan, length, end in zip(plans, lengths, accumulate(lengths), strict=True)
        if length
    ]


def _steps_within(budget: int, plans: list[StagePlan], max_steps: int | None) -> int:
    """A run's length changes which tasks it draws, so each length is tried by counting."""

    def tokens(steps: int) -> int:
        batches = (batch for plan in _laid_out(plans, steps) for batch in plan.batches())
        return sum(int(source.objective.lengths[rows].sum()) for _, source, rows in batches)

    steps = max(1, _SAMPLED_STEPS * budget // tokens(_SAMPLED_STEPS))
    steps = min(steps, max_steps or steps)
    while (used := tokens(steps)) > budget:
        if steps == 1:
            raise InputError(f"minbert.max_tokens is {budget}, and one step takes {used}")
        steps = max(1, steps * budget // used)
    return steps


def share_steps(total: int, lengths: Sequence[int]) -> list[int]:
    """Shares `total` in proportion to `lengths`. Each gets a step; if not all can, the last do."""
    if total <= len(lengths):
        return [0] * (len(lengths) - total) + [1] * total
    exact = np.array(lengths) * total / sum(lengths)
    shares = np.maximum(1, exact.astype(np.int64))
    while shares.sum() < total:
        shares[np.argmax(exact - shares)] += 1
    while shares.sum() > total:
        shares[np.argmax(np.where(shares > 1, shares - exact, -np.inf))] -= 1
    return shares.tolist()


def _what_trains(
    index: int, stage: Stage, sources: list[Source], names: list[str], notes: list[str]
) -> tuple[list[Source], list[str]]:
    used = {module for source in sources for module in source.modules}
    candidates = [name for name in names if module_of(name) in used]
    for pattern in stage.trainable:
        if not any(fnmatchcase(name, pattern) for name in candidates):
            raise InputError(
                f'trainable pattern "{pattern}" matches no parameter that stage {index + 1} uses; '
                f"names run from {candidates[0]} to {candidates[-1]}"
            )
    trainable = [name for name in candidates if any(fnmatchcase(name, p) for p in stage.trainable)]
    moving = set(map(module_of, trainable))
    for source in sources:
        if not source.modules & moving:
            notes.append(
                f"Stage {index + 1} takes no steps on {source.objective.name}, "
                "which has nothing trainable there"
            )
    return [source for source in sources if source.modules & moving], trainable


class _SourceBuilder:
    def __init__(
        self, config: Config, corpus: Corpus, model: Model, tokeniser: RunTokeniser, mine: Mining
    ) -> None:
        self.settings, self.corpus = config.settings, corpus
        self.specs, self.tokeniser, self.mine = model.specs, tokeniser, mine
        self.built: dict[tuple[str, str], Source] = {}
        self.encoded: dict[str, Encoded] = {}
        self.sides: dict[str, list[Sequences]] = {}

    def sources(self, stage: Stage) -> list[Source]:
        if stage.objective == "mlm":
            return [self._masked_words(stage)]
        build = self._ranking if stage.objective == "ranking" else self._supervised
        for task in stage.tasks or ():
            if (stage.objective, task) not in self.built:
                self.built[stage.objective, task] = build(task, self.settings.active_tasks[task])
        return [self.built[stage.objective, task] for task in stage.tasks or ()]

    def _encoded(self, task: str) -> Encoded:
        if task not in self.encoded:
            self.encoded[task] = self.tokeniser.for_head(self.specs[task], self.corpus.train[task])
        return self.encoded[task]

    def _sides(self, task: str) -> list[Sequences]:
        """A bi-encoder and the ranking loss read the same tokens."""
        if self.specs[task].separate:
            return self._encoded(task).inputs
        if task not in self.sides:
            self.sides[task] = self.tokeniser.apart(self.corpus.train[task])
        return self.sides[task]

    def _supervised(self, task: str, chosen: TaskSettings) -> Source:
        examples, spec = self.corpus.train[task], self.specs[task]
        if isinstance(spec, RetrievalHead):
            return self._retrieval(spec, examples, chosen)
        encoded = self._encoded(task)
        weights = spec.example_weights(examples.labels, chosen.choices())
        objective: Objective
        if chosen.ranking_weight:
            pairs = self._pairs(task, chosen)
            objective = WithRanking(spec, encoded, pairs, chosen.ranking_weight, weights)
        elif chosen.both_orders:
            backwards = spec.encode(self.tokeniser, examples.texts[::-1], examples.labels)
            objective = BothOrders(spec, encoded, backwards, weights)
        else:
            objective = Supervised(spec, encoded, weights, self.settings.seed)
        classes = examples.labels if chosen.oversample else None
        return Source(objective, chosen.loss_weight, chosen.sampling_weight, classes)

    def _retrieval(self, spec: RetrievalHead, examples: Examples, chosen: TaskSettings) -> Source:
        task, mined = spec.task.name, []
        if chosen.mined_negatives:
            mined = self.mine(task, examples, chosen.mined_negatives)
            self.corpus.notes.append(f"{task}: mined {sum(map(len, mined)):,} negatives")
        objective = Contrasting(spec, examples, self.tokeniser, mined, chosen.ranking_scale)
        return Source(objective, chosen.loss_weight, chosen.sampling_weight)

    def _ranking(self, task: str, chosen: TaskSettings) -> Source:
        objective = Ranking(task, self._pairs(task, chosen))
        if not len(objective.rows):
            raise InputError(f"the ranking stage needs positive pairs, and {task} has none")
        return Source(objective)

    def _pairs(self, task: str, chosen: TaskSettings) -> Pairs:
        examples, spec = self.corpus.train[task], self.specs[task]
        sides = self._sides(task)
        pooling = spec.vector_pooling if spec.separate else "mean"
        return Pairs(sides, text_ids(examples), examples.labels == 1, pooling, chosen.ranking_scale)

    def _masked_words(self, stage: Stage) -> Source:
        tasks, train = self.corpus.tasks, self.corpus.train
        columns = [
            x for name in stage.tasks or () for x in tasks[name].kind.as_in_file(train[name]).texts
        ]
        columns += [list(self.corpus.text_files[name]) for name in stage.text_files]
        texts = list(dict.fromkeys(text for column in columns for text in column))
        tokenizer = self.tokeniser.tokenizer
        masker = Masker(stage.mask_rate, tokenizer.mask_token_id, len(tokenizer))
        return Source(MaskedWords(self.tokeniser.passages(texts), masker, self.settings.seed))
