"""Prepares a run. Whatever can be wrong with its input is found here, before training starts."""

from dataclasses import dataclass
from pathlib import Path

from minbert_fast.errors import InputError
from minbert_fast.kinds.head import Model
from minbert_fast.ops import backend
from minbert_fast.settings.loading import Config
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.engines.deepspeed.config import PRECISIONS, EngineConfig, configure
from minbert_fast.training.evaluation import Evaluator
from minbert_fast.training.plan import StagePlan, plan_stages
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.storage import run_folder
from minbert_fast.training.storage.checkpoints import Checkpoint, Checkpoints
from minbert_fast.training.storage.identity import Identity
from minbert_fast.training.tokeniser import RunTokeniser


@dataclass(frozen=True)
class Job:
    config: Config
    engine_config: EngineConfig
    kernels: backend.Choice
    ranks: Ranks
    output: Path
    corpus: Corpus
    model: Model
    tokeniser: RunTokeniser
    plans: list[StagePlan]
    evaluator: Evaluator
    checkpoints: Checkpoints
    resumed: Checkpoint | None


def prepare(config: Config, output: Path | None, resume: bool, ranks: Ranks) -> Job:
    settings = config.settings
    if output is None and resume:
        raise InputError("--resume needs the run's folder as --output")
    if output is not None and ranks.is_first:
        run_folder.check(output, resume)
    corpus = Corpus.read(settings)

    ranks.connect()
    folder = ranks.on_first(lambda: output or run_folder.new_name())
    engine_config = configure(config, ranks.device, folder)
    kernels = backend.choose(ranks.device, PRECISIONS[engine_config.precision])
    model, tokeniser = load_model(config, corpus)
    plans = plan_stages(config, corpus, model, tokeniser)
    evaluator = Evaluator(corpus, model, tokeniser, ranks)

    corpus.notes += ranks.on_first(lambda: run_folder.claim(folder, resume))
    identity = Identity.of(config, corpus, engine_config, ranks.count)
    saved = Checkpoints(folder, identity, settings.keep_checkpoints, ranks)
    resumed, notes = ranks.on_first(saved.latest) if resume else (None, [])
    corpus.notes += notes
    if resumed and ranks.largest(int(not resumed.folder.is_dir())):
        raise InputError(f"not every node sees {resumed.folder}; resuming needs a shared folder")
    if resumed:
        resumed.load_weights(model)
    return Job(
        config,
        engine_config,
        kernels,
        ranks,
        folder,
        corpus,
        model,
        tokeniser,
        plans,
        evaluator,
        saved,
        resumed,
    )


def load_model(config: Config, corpus: Corpus) -> tuple[Model, RunTokeniser]:
    # transformers takes seconds to import, which a mistyped path should not wait for.
    from minbert_fast.model.saving import longest_sequence
    from minbert_fast.training.pretrained import load_pretrained

    settings = config.settings
    model, tokenizer = load_pretrained(settings, corpus.tasks, corpus.notes)
    limit = longest_sequence(model.bert.config)
    if (settings.max_length or 0) > limit:
        raise InputError(
            f"minbert.max_length is {settings.max_length}; the model's limit is {limit}"
        )
    return model, RunTokeniser(tokenizer, settings.max_length or limit, corpus.notes)
