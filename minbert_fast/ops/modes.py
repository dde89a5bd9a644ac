"""Recognises what the kernels can take: plain tensors, in plain eager or compiled code.

A kernel reads raw memory. It cannot see a tangent, a vmap's axis or what a tensor subclass means.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from minbert_fast.ops import torch_internals

_PLAIN = (Tensor, nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested


def is_plain_or_traced(tensor: Tensor) -> bool:
    """Tracers' stand-ins reach the registered ops, which never give them to a kernel."""
    return is_plain(tensor) or torch_internals.is_tracers_tensor(tensor)


def describe(tensor: Tensor) -> str:
    return "a nested or sparse tensor" if type(tensor) in _PLAIN else f"a {type(tensor).__name__}"


def transform_reason() -> str | None:
    if torch_internals.is_transforming():
        return "a torch.func transform is active"
    if torch_internals.is_in_forward_mode():
        return "forward-mode differentiation is active"
    return None


def tracer_reason() -> str | None:
    """Whose result must not depend on this package, or on one batch's values."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "it is being traced for export"
    for mode in torch_internals.dispatch_modes():
        if type(mode).__module__.startswith("torch."):
            return f"{type(mode).__name__} is active"
    return None


def needs_torch_gradient(grad: Tensor) -> bool:
    """In a backward pass: whether it is itself differentiated, or batched."""
    return (
        torch.is_grad_enabled()
        or transform_reason() is not None
        or torch_internals.is_batched_gradient(grad)
    )


def torch_gradient(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> tuple[Tensor, ...]:
    """Of each input, by computing the op again in torch."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, as one input may have been computed from another.
        own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(reference(*own), own, grad, create_graph=keeps_graph)
