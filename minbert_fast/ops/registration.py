"""Registers a kernel with `torch.library`, and skips the dispatcher where nothing is watching.

Tracers and dispatch modes need the registered op. Plain eager calls do not, and its Python layers
cost more than a small kernel does.
"""

from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

import torch

from minbert_fast.ops import torch_internals

_PLAIN = {torch.Tensor, torch.nn.Parameter, torch.dtype, NoneType, bool, int, float, str, list}


class Op:
    """`run` returns fresh tensors, and takes a tensor first."""

    def __init__(self, name: str, fake: Callable[..., Any], run: Callable[..., Any]) -> None:
        self._name, self._run = name, run
        self.registered = torch.library.custom_op(f"minbert::{name}", run, mutates_args=())
        self.registered.register_fake(fake)
        # Without a gradient of its own, the registered op is the one that says so.
        self._recorded: Callable[..., Any] = self.registered

    def set_gradient(self, save: Callable[..., None], differentiate: Callable[..., Any]) -> None:
        """As `register_autograd`'s `setup_context` and `backward`."""
        self.registered.register_autograd(differentiate, setup_context=save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := self._run(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(f"minbert_{self._name}", (torch.autograd.Function,), methods)
        self._recorded = function.apply

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched(arguments):
            return self.registered(*arguments)
        return (self._recorded if torch.is_grad_enabled() else self._run)(*arguments)


def op(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Op]:
    """`fake` allocates the outputs, for tracers."""
    return partial(Op, name, fake)


def _is_watched(arguments: tuple[Any, ...]) -> bool:
    return (
        not _PLAIN.issuperset(map(type, arguments))
        or arguments[0].is_meta
        or torch_internals.is_dispatch_watched()
    )
