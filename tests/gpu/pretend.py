"""A pretend GPU, so that the code for one runs, with real values, on a machine that has none.

Its tensors lie in the host's memory, and say that they are on cuda:0. Mixing them with the host's
is an error, as on a card. Triton runs in its interpreter. A CUDA graph is a list of the operations
that were recorded, which a replay runs again on the same memory.

It shows what is launched, what waits and what is computed. It shows nothing of CUDA itself.
"""

import math
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from minbert_fast.errors import warn_fallback
from minbert_fast.ops import backend, cards, torch_internals

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
H100, T4 = (9, 0), (7, 5)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_WORK = _ALLOCATIONS | {"_unsafe_view", "set_", "resize_", "record_stream", "lift_fresh"}
_READS_BACK = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal"}
_TAKES_HOST_TENSORS = {"copy_", "index", "index_put_", "set_"}
# These clear a buffer first, or reduce in a second kernel.
_LAUNCHES_ON_A_CARD = {
    "embedding_dense_backward": 2,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 3,
}
_PRODUCTS = {"mm", "addmm", "bmm"}


def _dropout(x, p=0.5, training=True, inplace=False):
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, **options):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, **options)


# With dropout, a host takes several operations for what a card does in one.
_AS_ON_A_CARD = {"dropout": _dropout, "scaled_dot_product_attention": _attention}


def _is_on_card(value):
    if not isinstance(value, Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return value.layout == torch.strided and hasattr(value.untyped_storage(), "on_card")


def _names_card(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Card:
    """With `computes` off, Triton's kernels and the products give zeros. That serves for counts."""

    def __init__(self, capability=H100, computes=True, memory=80 << 30):
        self.capability, self.computes, self.memory = capability, computes, memory
        self.launches, self.waits = Counter(), Counter()
        self.makes_on_card = False  # Where an operation's inputs do not tell.
        self.is_crossing = False
        self.recording = None

    def reset_counts(self):
        self.launches.clear()
        self.waits.clear()

    def wait(self, cause):
        if self.recording is not None:
            raise RuntimeError(f"{cause} is not permitted while a graph is recorded")
        self.waits[cause] += 1

    def cross(self, to_card, blocks=True):
        if self.recording is not None:
            raise RuntimeError("a graph would replay a copy from the host's freed memory")
        self.launches["copy to the card" if to_card else "copy to the host"] += 1
        if blocks or not to_card:
            self.wait("a blocking copy")

    @contextmanager
    def making(self, on_card, is_crossing=False):
        before = self.makes_on_card, self.is_crossing
        self.makes_on_card, self.is_crossing = on_card, is_crossing
        try:
            yield
        finally:
            self.makes_on_card, self.is_crossing = before

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            for target, name, value in self._patches():
                stack.enter_context(patch.object(target, name, value))
            stack.callback(_forget)
            _forget()
            stack.enter_context(_Operations(self))
            stack.enter_context(_Functions(self))
            yield self

    def _patches(self):
        stream = SimpleNamespace(wait_stream=lambda other: None, is_capturing=lambda: False)
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda *_: "a pretend card",
            "get_device_capability": lambda *_, **__: self.capability,
            "is_bf16_supported": lambda **_: self.capability >= (8, 0),
            "is_current_stream_capturing": lambda: self.recording is not None,
            "synchronize": lambda *_: self.wait("synchronize"),
            "max_memory_allocated": lambda: 0,
            "memory_reserved": lambda *_: 0,
            "mem_get_info": lambda *_: (self.memory, self.memory),
            "manual_seed_all": lambda seed: None,
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "set_rng_state": lambda state, *_: torch.set_rng_state(state),
            "graph_pool_handle": object,
            "CUDAGraph": partial(_Graph, self),
            "graph": lambda graph, *_: graph.recorded(),
            **dict.fromkeys(("device", "device_of", "stream"), lambda _: nullcontext()),
            **dict.fromkeys(("Stream", "current_stream", "default_stream"), lambda *_: stream),
        }
        yield from ((torch.cuda, name, value) for name, value in cuda.items())
        yield torch.accelerator, "current_stream", lambda *_: stream
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            yield torch, name, partial(lambda real, *_: real("cpu"), getattr(torch, name))
        autocast, launcher = torch.autocast.__init__, import_module("triton.runtime.interpreter")
        yield (
            torch.autocast,
            "__init__",
            lambda own, device_type, *a, **k: autocast(own, "cpu", *a, **k),
        )
        yield torch_internals, "is_dispatch_watched", lambda: False
        yield torch_internals, "unowned", Tensor.detach
        yield backend, "triton_is_interpreted", lambda: False
        yield backend, "_triton_problem", lambda device: ""
        yield launcher.GridExecutor, "__call__", self._counted(launcher.GridExecutor.__call__)

    def _counted(self, interpret):
        def launch(executor, *arguments, **options):
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            if not all(map(_is_on_card, tensors)):
                raise ValueError("a Triton kernel cannot read a tensor on the host")
            run = partial(interpret, executor, *arguments, **options) if self.computes else dict
            if self.recording is not None:
                with _unwatched():
                    aliases = tree_map_only(Tensor, Tensor.detach, arguments)
                run = partial(interpret, executor, *aliases, **options) if self.computes else dict
                return self.recording.append(run)
            self.launches[
                f"{executor.fn.__module__.rpartition('.')[2]}.{executor.fn.__name__}"
            ] += 1
            with _unwatched():
                return run()

        return launch


@contextmanager
def deepspeed_on(card):
    """DeepSpeed stays on its CPU accelerator, which now names the card."""
    from minbert_fast.training.engines.deepspeed import internals
    from minbert_fast.training.ranks import Ranks

    deepspeed = internals.import_deepspeed("cpu")
    changes = {
        "device_name": lambda *_: "cuda:0",
        "current_device_name": lambda: "cuda:0",
        "on_accelerator": _is_on_card,
        "is_fp16_supported": lambda: True,
        "synchronize": lambda *_: card.wait("synchronize"),
    }
    with (
        patch.multiple(deepspeed.get_accelerator(), **changes),
        patch.object(internals, "import_deepspeed", lambda device_type: deepspeed),
        patch.object(Ranks, "backend", "gloo"),
        card.installed(),
    ):
        yield card


def _forget():
    for cached in (backend.capability, cards._problem, warn_fallback):
        cached.cache_clear()


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _Graph:
    def __init__(self, card):
        self._card, self._steps = card, []

    @contextmanager
    def recorded(self):
        self._card.recording = self._steps
        try:
            yield
        finally:
            self._card.recording = None

    def replay(self):
        self._card.launches["graph"] += 1
        with _unwatched(), torch.no_grad():
            for step in self._steps:
                step()


class _Functions(TorchFunctionMode):
    """Makes the card's tensors say where they are, and follows their moves."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, card = dict(kwargs or {}), self.card
        on_card = any(map(_is_on_card, tree_leaves((args, kwargs))))
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if on_card and name in ("device", "is_cuda", "is_cpu"):
            return {"device": CARD, "is_cuda": True, "is_cpu": False}[name]
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(function, *args, **kwargs)
        if function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._backward(function, on_card, args, kwargs)
        if on_card and name == "numpy":
            raise TypeError("can't convert a cuda tensor to numpy")
        if on_card and name == "tolist":
            card.cross(to_card=False)
        if on_card and name in _AS_ON_A_CARD and not card.computes:
            function = _AS_ON_A_CARD[name]
        if kwargs.get("device") is not None and function is not torch._C._nn._parse_to:
            on_card = _names_card(kwargs["device"])
            kwargs["device"] = HOST if on_card else kwargs["device"]
        if on_card and name in ("tensor", "new_tensor"):
            card.cross(to_card=True)
        with card.making(on_card):
            return function(*args, **kwargs)

    def _move(self, function, tensor, *args, copy=False, **kwargs):
        if function is not Tensor.to:
            args = (HOST if function is Tensor.cpu else CARD,)
        elif args and isinstance(args[0], Tensor):
            args = CARD if _is_on_card(args[0]) else HOST, args[0].dtype
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_card = _is_on_card(tensor) if device is None else _names_card(device)
        if crosses := to_card != _is_on_card(tensor):
            self.card.cross(to_card, blocks=not non_blocking)
        options = {"copy": copy or crosses, "memory_format": layout or torch.preserve_format}
        with self.card.making(to_card, crosses):
            return tensor.to(HOST if to_card else device, dtype, **options)

    def _backward(self, function, on_card, args, kwargs):
        """torch switches a mode off within the call that it handles, and here ours must stay on."""
        real = torch.autograd.graph._engine_run_backward

        def watched(*args, **kwargs):
            with self:
                return real(*args, **kwargs)

        with patch("torch.autograd._engine_run_backward", watched), self.card.making(on_card):
            return function(*args, **kwargs)


class _Operations(TorchDispatchMode):
    """Marks results as the card's, counts launches and waits, and records graphs."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        card, name = self.card, operation.__name__.partition(".")[0]
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if card.is_crossing or not inputs or name == "lift_fresh":
            on_card = card.makes_on_card
        else:
            on_card = any(map(_is_on_card, inputs))
        if not on_card:
            return operation(*args, **kwargs)
        is_copy = name == "copy_" and _is_on_card(args[0]) != _is_on_card(args[1])
        if is_copy:
            card.cross(_is_on_card(args[0]), blocks=not (args[2:] and args[2]))
        elif not (card.is_crossing or name == "lift_fresh"):
            self._check(name, inputs)
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        is_work = not (is_view or is_copy or card.is_crossing or name in _NO_WORK)
        if is_work and card.recording is not None:
            out = self._record(operation, args, kwargs)
        else:
            out = self._compute(operation, args, kwargs)
            if is_work and not (name == "copy_" and args[0].is_set_to(args[1])):
                card.launches[name] += _launches(name, args)
        if name in _ALLOCATIONS and not card.computes:
            out.zero_()
        if not operation._schema.is_mutable:
            for each in tree_leaves(out):
                if isinstance(each, Tensor) and (each.dim() or "attention" not in name):
                    each.untyped_storage().on_card = True
        return out

    def _check(self, name, inputs):
        is_mixed = any(each.dim() and not _is_on_card(each) for each in inputs)
        if is_mixed and name not in _TAKES_HOST_TENSORS:
            raise RuntimeError(f"{name} got tensors on both the card and the host")
        is_masked = name == "index" and any(each.dtype == torch.bool for each in inputs[1:])
        if name in _READS_BACK or is_masked or (is_mixed and name.startswith("index")):
            self.card.wait(name)

    def _record(self, operation, args, kwargs):
        """As on a card, nothing is written yet."""
        own_args, own_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        if operation._schema.is_mutable or not operation._schema.returns:
            self.card.recording.append(partial(operation, *own_args, **own_kwargs))
            return args[0] if operation._schema.returns else None
        out = self._compute(operation, args, kwargs)
        places = [each.detach() for each in tree_leaves(out) if isinstance(each, Tensor)]

        def again():
            results = tree_leaves(self._compute(operation, own_args, own_kwargs))
            for place, result in zip(places, filter(torch.is_tensor, results), strict=True):
                place.copy_(result)

        self.card.recording.append(again)
        return out

    def _compute(self, operation, args, kwargs):
        if operation.__name__.partition(".")[0] not in _PRODUCTS:
            return operation(*args, **kwargs)
        if not self.card.computes:
            return args[0].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        # A host's 16-bit products are very slow.
        return operation(*(each.float() for each in args), **kwargs).to(args[0].dtype)


def _launches(name, args):
    """By torch's limits: a launch over many tensors takes 320 blocks of 65,536 elements."""
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / 64)
    if not name.startswith(("_foreach_", "_fused_")):
        return _LAUNCHES_ON_A_CARD.get(name, 1)
    blocks = sum(math.ceil(each.numel() / 65536) for each in args[0])
    by_tensors = len(args[0]) / (36 if name.startswith("_fused_") else 64)
    return math.ceil(max(blocks / 320, by_tensors)) + (2 if name == "_foreach_norm" else 0)
