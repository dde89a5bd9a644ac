"""An encoder's two passes as CUDA graphs, which autograd sees as one operation.

Results are copied out of the graphs' memory, so a caller may keep them, and may call in any order.
"""

import copy
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minbert_fast.encoder import buckets, packed
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.encoder.snapshot import Snapshot
from minbert_fast.ops import modes, torch_internals
from minbert_fast.ops.recording import Recorder

# One for all models, as no graph may be replayed or recorded while another is recorded.
_lock = threading.Lock()


class Call:
    """A batch, rounded up, and all else that a pass over it depends on."""

    def __init__(self, snapshot: Snapshot, tokens: PackedTokens, rows: Tensor | None) -> None:
        self.snapshot, self.device = snapshot, tokens.ids.device
        self._packing = packing = buckets.filled_packing(tokens.packing.lengths)
        self.wanted = tokens.packing.tokens if rows is None else rows.shape[0]
        parts = [packing.offsets.to(self.device, non_blocking=True)]
        parts += (
            buckets.padded(x, packing.tokens) for x in (tokens.ids, tokens.types, tokens.positions)
        )
        if rows is not None:
            parts.append(buckets.padded(rows, buckets.rounded(self.wanted)))
        self._sizes, self.numbers = [part.shape[0] for part in parts], torch.cat(parts)
        self._autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        self._random_state = torch.cuda.get_rng_state(self.device)
        matmul = torch.backends.cuda.matmul
        self.key: Hashable = (
            *self._sizes,
            packing.max_length,
            snapshot.settings,
            self._autocast,
            matmul.fp32_precision,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_reduced_precision_reduction,
            torch.are_deterministic_algorithms_enabled(),
        )

    def compute(self, numbers: Tensor, stand_ins: Sequence[Tensor]) -> Tensor:
        packing = copy.copy(self._packing)
        packing.offsets, ids, types, positions, *rows = numbers.split(self._sizes)
        encoder = self.snapshot.with_stand_ins(stand_ins)
        # A cast that autocast kept would be in the graph for good, though its weight changes.
        with torch.autocast("cuda", *self._autocast, cache_enabled=False):
            return packed.encode(encoder, PackedTokens(ids, types, positions, packing), *rows)

    @contextmanager
    def with_the_same_dropout(self) -> Iterator[None]:
        with torch.random.fork_rng([self.device]):
            torch.cuda.set_rng_state(self._random_state, self.device)
            yield


@dataclass(frozen=True)
class _Backward:
    graph: torch.cuda.CUDAGraph
    grad: Tensor
    weight_grads: list[Tensor]


@dataclass(frozen=True)
class _Passes:
    forward: torch.cuda.CUDAGraph
    numbers: Tensor
    states: Tensor
    backward: _Backward | None


class Replays:
    """The graphs of weights that lie in one place. Each replay overwrites all of their memory."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = Recorder(device)
        self._passes: dict[Hashable, _Passes] = {}
        self._holder: object = None  # The ticket of the call whose activations are there.

    def __contains__(self, call: Call) -> bool:
        return call.key in self._passes

    def encode(self, call: Call) -> Tensor:
        with _lock:
            if call not in self:
                self._passes[call.key] = self._record(call)
        if not call.snapshot.learnt:
            return self.forward(call, None)
        return _Replayed.apply(self, call, *call.snapshot.learnt)

    def forward(self, call: Call, ticket: object) -> Tensor:
        with _lock:
            self._holder = ticket
            return self._replay_forward(call)[: call.wanted].clone()

    def backward(self, call: Call, ticket: object, grad: Tensor) -> Sequence[Tensor]:
        backward = self._passes[call.key].backward
        assert backward is not None
        with _lock:
            if self._holder is not ticket:
                with call.with_the_same_dropout():
                    self._replay_forward(call)
            self._holder = None
            backward.grad[: call.wanted].copy_(grad)
            backward.grad[call.wanted :].zero_()
            backward.graph.replay()
            return torch._foreach_mul(backward.weight_grads, 1)  # Copies, in a few launches.

    def _replay_forward(self, call: Call) -> Tensor:
        passes = self._passes[call.key]
        passes.numbers.copy_(call.numbers)
        passes.forward.replay()
        return passes.states

    def _record(self, call: Call) -> _Passes:
        # Aliases, so that the weights' own hooks, such as DDP's, see nothing of the recording.
        weights = [weight.detach().requires_grad_() for weight in call.snapshot.learnt]

        def forward() -> tuple[Tensor, Tensor]:
            states = call.compute(numbers, weights)
            return states, torch.empty_like(states)

        def backward(states: Tensor, grad: Tensor) -> Sequence[Tensor]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(states, weights, grad) if weights else ()

        with torch.inference_mode(False), torch.set_grad_enabled(bool(weights)):
            numbers = call.numbers.clone()
            with self.recorder.rehearsed(lambda: backward(*forward())):
                first, (states, grad) = self.recorder.record(forward)
                if weights:
                    second, grads = self.recorder.record(lambda: backward(states, grad))
            # The pool gets their memory back, or each shape of batch would hold all the gradients.
            unowned = torch_internals.unowned
            recorded = (
                _Backward(second, unowned(grad), list(map(unowned, grads))) if weights else None
            )
            return _Passes(first, numbers, unowned(states), recorded)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replays: Replays, call: Call, *weights: Tensor) -> Tensor:
        ctx.replays, ctx.call, ctx.ticket = replays, call, object()
        ctx.addresses = _addresses(call)
        ctx.save_for_backward(*weights)  # So that autograd notices a write to one.
        return replays.forward(call, ctx.ticket)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weights, call = ctx.saved_tensors, ctx.call
        if not modes.needs_torch_gradient(grad) and _addresses(call) == ctx.addresses:
            return None, None, *ctx.replays.backward(call, ctx.ticket, grad)

        def without_graphs(*stand_ins: Tensor) -> Tensor:
            return call.compute(call.numbers, stand_ins)[: call.wanted]

        with call.with_the_same_dropout():
            return None, None, *modes.torch_gradient(without_graphs, weights, grad)


def _addresses(call: Call) -> list[int]:
    """A wrapper such as FSDP may move the weights between the two passes."""
    return [weight.data_ptr() for weight in call.snapshot.weights]
