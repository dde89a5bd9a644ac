"""Prepares a run. Whatever can be wrong with its input is found here, before training starts."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from minbert_fast.data.sources.memory import InMemory
from minbert_fast.errors import InputError, option
from minbert_fast.kinds.head import Model
from minbert_fast.ops import backend
from minbert_fast.process import kept_environment
from minbert_fast.settings.loading import Config
from minbert_fast.training import int8_trial, recipe
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.choosing import configure, leaves_precision_open
from minbert_fast.training.engines.engine import PRECISIONS, Setup
from minbert_fast.training.engines.plain import PlainSetup
from minbert_fast.training.evaluation import Evaluator
from minbert_fast.training.head_fits import HeadFits
from minbert_fast.training.mining import Miner
from minbert_fast.training.plan import StagePlan, plan_stages
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.start import Start
from minbert_fast.training.storage import run_folder
from minbert_fast.training.storage.checkpoints import Beginning, Checkpoint, Checkpoints
from minbert_fast.training.storage.identity import Identity
from minbert_fast.training.tokeniser import RunTokeniser

_BERTS_LENGTH = 512


@dataclass(frozen=True)
class Job:
    config: Config
    setup: Setup
    precision_reason: str  # Empty unless this run chose between int8 and floating point.
    kernels: backend.Choice
    ranks: Ranks
    output: Path
    corpus: Corpus
    model: Model
    tokeniser: RunTokeniser
    plans: list[StagePlan]
    evaluator: Evaluator
    head_fits: HeadFits
    checkpoints: Checkpoints
    resumed: Checkpoint | None

    @property
    def may_split_batches(self) -> bool:
        """DeepSpeed takes a fixed number of micro-batches."""
        return isinstance(self.setup, PlainSetup)

    @property
    def splits_long_batches(self) -> bool:
        return self.may_split_batches and self.tokeniser.max_length > _BERTS_LENGTH


@contextmanager
def prepared(
    config: Config,
    output: Path | None,
    resume: bool,
    ranks: Ranks,
    tables: Mapping[str, InMemory] | None = None,
) -> Iterator[Job]:
    """The run's folder is locked until the block ends. `tables` stand in for files."""
    if output is None and resume:
        raise InputError(f"{option('resume', True)} needs the run's folder as {option('output')}")
    if output is not None:
        ranks.on_first(lambda: run_folder.check(output, resume))
    start = Start(config)
    corpus = Corpus.read(config.settings, tables, start.widen)
    folder = ranks.on_first(lambda: output or run_folder.new_name())
    began = Beginning.of(folder if resume else None, ranks)
    with kept_environment():
        setup = configure(config, ranks, folder, began.precision, began.needs_deepspeed)
        kernels = backend.choose(ranks.device, PRECISIONS[setup.precision])
        # transformers takes seconds to import, which a mistyped path should not wait for.
        from minbert_fast.model.stock_loading import quietly
        from minbert_fast.training.pretrained import load_pretrained, with_heads

        with quietly():
            pretrained = load_pretrained(config.settings, start, corpus.notes)
            facts = recipe.Facts.of(pretrained.bert.config, pretrained.sentence)
            config = recipe.completed(config, corpus, start, facts)
            settings = config.settings
            model, tokeniser = with_heads(pretrained, settings, corpus.tasks, corpus.notes)
            start.fill_heads(model, corpus.train, corpus.notes)
            # The same on a resume, whatever the trial found, as the negatives must be the same.
            may_take_int8 = setup.precision == "int8" or leaves_precision_open(config)
            mines_in_int8 = may_take_int8 and int8_trial.speeds_up_prediction(model, ranks)
            mine = Miner(model, tokeniser, corpus.dev, setup, ranks, mines_in_int8)
            plans = plan_stages(config, corpus, model, tokeniser, mine)
            evaluator = Evaluator(settings, corpus, model, tokeniser, ranks)
        corpus.notes += start.notes()
        corpus.notes += recipe.notes(settings, corpus, start, facts.layers, plans[-1].steps.stop)
        precision_reason = ""
        if began.is_new and leaves_precision_open(config):
            parts = ranks.count * config.accumulation
            verdict = int8_trial.judge(model, plans, setup, ranks, parts)
            precision_reason = verdict.reason
            if verdict.takes_int8:
                setup = configure(config, ranks, folder, "int8", began.needs_deepspeed)
        model.use_int8(setup.precision == "int8")
        evaluator.first_outcomes = mine.first_outcomes(setup.precision)

    identity = Identity.of(config, corpus, setup, ranks.count, began.needs_deepspeed)
    if ranks.count > 1:
        _require_one_run(identity, corpus.dev_fingerprint(evaluator.rows()), ranks)
    with ExitStack() as lock:
        claim = run_folder.claimed(folder, resume)
        corpus.notes += ranks.on_first(lambda: lock.enter_context(claim))
        saved = Checkpoints(folder, identity, config.settings.keep_checkpoints, ranks)
        resumed = _resume(saved, model, corpus.notes) if resume else None
        yield Job(
            config,
            setup,
            precision_reason,
            kernels,
            ranks,
            folder,
            corpus,
            model,
            tokeniser,
            plans,
            evaluator,
            HeadFits(settings, corpus, model, tokeniser, setup, ranks, start),
            saved,
            resumed,
        )


def _require_one_run(identity: Identity, dev: str, ranks: Ranks) -> None:
    """Each node reads its own files. The model may lie under another path."""
    own = identity.binding | identity.layout | {"the dev data": dev, "minbert.model": None}
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"{key} differs between rank 0 and rank {rank}; give every node the same "
                    "files and settings"
                )


def _resume(saved: Checkpoints, model: Model, notes: list[str]) -> Checkpoint | None:
    checkpoint, more_notes = saved.latest()
    notes += more_notes
    if checkpoint is None:
        return None
    if checkpoint.state["version"] == 1 and saved.ranks.largest(
        int(not checkpoint.folder.is_dir())
    ):
        raise InputError(
            f"not every node sees {checkpoint.folder}; its format needs a shared folder"
        )
    checkpoint.load_weights(model)
    return checkpoint
