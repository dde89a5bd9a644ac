"""Prepares a run. Whatever can be wrong with its input is found here, before training starts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minbert_fast.encoder.family import longest_sequence
from minbert_fast.errors import InputError
from minbert_fast.ops import backend
from minbert_fast.tasks.model import MultitaskModel
from minbert_fast.training import checkpoints
from minbert_fast.training.checkpoints import Checkpoints, Progress
from minbert_fast.training.config import Config
from minbert_fast.training.corpus import Corpus, Tokeniser
from minbert_fast.training.engine_config import PRECISIONS, EngineConfig, configure
from minbert_fast.training.evaluation import Evaluator
from minbert_fast.training.plan import StagePlan, plan_stages
from minbert_fast.training.ranks import Ranks


@dataclass(frozen=True)
class Job:
    config: Config
    engine_config: EngineConfig
    kernels: backend.Choice
    ranks: Ranks
    output: Path
    corpus: Corpus
    model: MultitaskModel
    tokeniser: Tokeniser
    plans: list[StagePlan]
    evaluator: Evaluator
    checkpoints: Checkpoints
    resumed: Progress | None


def prepare(config: Config, output: Path | None, resume: bool, ranks: Ranks) -> Job:
    settings = config.settings
    if output is None and resume:
        raise InputError("--resume needs the run's folder as --output")
    if output is not None:
        checkpoints.check_output(output, resume)
    corpus = Corpus.read(settings)

    ranks.connect()
    output = ranks.from_first(output or checkpoints.new_run_folder())
    assert output is not None
    engine_config = configure(config, ranks.device, output)
    kernels = backend.choose(ranks.device, PRECISIONS[engine_config.precision])
    model, tokeniser = load_model(config, corpus)
    plans = plan_stages(config, corpus, model, tokeniser)
    evaluator = Evaluator(corpus, model, tokeniser, ranks)

    engine: dict[str, Any] = {
        "the number of ranks": ranks.count,
        "the precision": engine_config.precision,
        "zero_optimization.stage": engine_config.zero_stage,
    }
    identity = checkpoints.identity(config, corpus.fingerprints(), **engine)
    saved = Checkpoints(output, identity, settings.keep_checkpoints, ranks)
    resumed = saved.latest() if resume else None
    if resume and resumed is None:
        corpus.notes.append(f"{output} has no complete checkpoint, so this starts from step 0")
    try:
        saved.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from None
    if not os.access(saved.folder, os.W_OK):
        raise InputError(f"cannot write to {output}: permission denied")
    return Job(
        config,
        engine_config,
        kernels,
        ranks,
        output,
        corpus,
        model,
        tokeniser,
        plans,
        evaluator,
        saved,
        resumed,
    )


def load_model(config: Config, corpus: Corpus) -> tuple[MultitaskModel, Tokeniser]:
    # transformers takes seconds to import, which a mistyped path should not wait for.
    from minbert_fast.training.pretrained import load_pretrained

    settings = config.settings
    model, tokenizer = load_pretrained(settings, corpus.notes)
    limit = longest_sequence(model.bert.config)
    if (settings.max_length or 0) > limit:
        raise InputError(
            f"minbert.max_length is {settings.max_length}; the model's limit is {limit}"
        )
    return model, Tokeniser(tokenizer, settings.max_length or limit, corpus.notes)
