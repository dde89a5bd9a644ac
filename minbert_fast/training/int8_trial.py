"""Decides whether a new run's "auto" precision is int8, by trying it on the run's own model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.sampling import share_out
from minbert_fast.errors import option
from minbert_fast.kinds.head import Model
from minbert_fast.ops.products import own_unit
from minbert_fast.optim.kernels import sum_of_squares
from minbert_fast.training.engines.engine import Setup
from minbert_fast.training.plan import StagePlan
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.stepping import MOST_TOKENS, Source

MAX_ERROR = 0.08  # Another draw of dropout changes a gradient by about 1.
# One sentence can spoil a batch, as BERT's attention can tip at any rounding. So where the first
# batch is over the limit, most of this many decide.
_BATCHES_IN_DOUBT = 3
_MOST_EXAMPLES = 32  # Of a rank's, so that the trial stays short.
# In a narrower model or a smaller micro-batch, quantising takes most of what the products save.
MIN_WIDTH, MIN_TOKENS = 256, 64


@dataclass(frozen=True)
class Verdict:
    takes_int8: bool
    reason: str  # Empty where int8 is never a choice: on a GPU, or off the packed path.


def judge(
    model: Model, plans: Sequence[StagePlan], floating: Setup, ranks: Ranks, parts: int
) -> Verdict:
    """Every rank calls it. A step's rows are shared out in `parts`."""
    if ranks.device.type != "cpu" or model.stock_reason:
        return Verdict(False, "")
    kept = f"Training in {floating.precision}, as"
    if reason := _why_no_gain(model, ranks):
        return Verdict(False, f"{kept} {reason}")
    plan = max(plans, key=lambda plan: len(plan.trainable))
    batches = list(islice(plan.batches(), _BATCHES_IN_DOUBT))
    tokens = np.mean([source.objective.lengths[rows].sum() for _, source, rows in batches])
    if tokens < MIN_TOKENS * parts:
        return Verdict(False, f"{kept} int8 gains little below {MIN_TOKENS} tokens a micro-batch")
    errors: list[float] = []
    for batch in batches:
        errors.append(_gradient_error(model, plan, batch, floating, ranks, parts))
        if errors[0] <= MAX_ERROR:
            break
    listed = ", ".join(f"{error:.1%}" for error in errors)
    found = f"the gradient is {listed} from {floating.precision}'s"
    found += f" on {len(errors)} batches" if errors[1:] else " on one batch"
    if 2 * sum(error <= MAX_ERROR for error in errors) <= len(errors):
        return Verdict(False, f"{kept} in int8 {found}, and the limit is {MAX_ERROR:.0%}")
    return Verdict(
        True,
        f"Training in int8, which is faster here: {found}, and the limit is {MAX_ERROR:.0%}. "
        f"For floating point, give {option('precision', floating.precision)}",
    )


def speeds_up_prediction(model: Model, ranks: Ranks) -> bool:
    """Every rank calls it."""
    return ranks.device.type == "cpu" and not (model.stock_reason or _why_no_gain(model, ranks))


def _why_no_gain(model: Model, ranks: Ranks) -> str | None:
    if ranks.largest(int(own_unit(torch.int8) is None)):
        return "there is no int8 kernel for this processor or back end"
    if model.bert.config.hidden_size < MIN_WIDTH:
        return f"int8 gains little for a model narrower than {MIN_WIDTH}"
    return None


def _gradient_error(
    model: Model,
    plan: StagePlan,
    batch: tuple[int, Source, np.ndarray],
    floating: Setup,
    ranks: Ranks,
    parts: int,
) -> float:
    """Relative to the gradient's norm, on each rank's first micro-batch, with the same dropout."""
    step, source, rows = batch
    objective = source.objective
    part = share_out(rows, objective.lengths, parts)[ranks.rank][:_MOST_EXAMPLES]
    part = part[: max(1, np.searchsorted(np.cumsum(objective.lengths[part]), MOST_TOKENS, "right"))]
    params = list(map(model.get_parameter, plan.trainable))

    def loss() -> Tensor:
        torch.manual_seed(step)
        return objective.loss(model, part, rows, step)

    # Each gradient is used as it comes, or the trial would set the peak memory of a run under ZeRO.
    expected: dict[Tensor, Tensor] = {}
    squares = torch.zeros(2, dtype=torch.float64)  # Of the differences, and of the expected.

    def keep(param: Tensor, grad: Tensor) -> None:
        expected[param] = grad.bfloat16()  # Its rounding is far below the limit.

    def compare(param: Tensor, grad: Tensor) -> None:
        wanted = expected.pop(param).float()
        squares.add_(torch.stack([sum_of_squares([x]) for x in (grad - wanted, wanted)]))

    with _training_only(model, params), torch.random.fork_rng(devices=[]):
        _backward(floating.in_precision(ranks.device)(loss)(), params, keep)
        model.use_int8()
        _backward(loss(), params, compare)
    differences, total = ranks.sum(squares)
    return float((differences / total).sqrt())


def _backward(
    loss: Tensor, params: Sequence[Tensor], use: Callable[[Tensor, Tensor], None]
) -> None:
    def take(param: Any) -> None:
        use(param, param.grad)
        param.grad = None

    with ExitStack() as hooks:
        for param in params:
            hooks.enter_context(param.register_post_accumulate_grad_hook(take))
        loss.backward()


@contextmanager
def _training_only(model: Model, params: Sequence[Tensor]) -> Iterator[None]:
    was_training, words = model.training, model.encoder.words
    # A user's head may keep statistics of the batches that it sees.
    buffers = {name: buffer.clone() for name, buffer in model.heads.named_buffers()}
    model.train().requires_grad_(False)
    for param in params:
        param.requires_grad_()
    words.sparse = True
    try:
        yield
    finally:
        words.sparse = False
        for name, saved in buffers.items():
            model.heads.get_buffer(name).copy_(saved)
        model.train(was_training).requires_grad_()
        model.use_int8(False)
