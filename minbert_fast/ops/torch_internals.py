"""Every use of torch's private API, but for the `_foreach` functions that its docs list."""

import ctypes
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

DECORATORS = "torch.utils._contextlib"  # The home of what `@torch.no_grad()` makes.
_OMP_PAUSE_SOFT = 1
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, whose imports take as long as torch's."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def parallel_for() -> Any:
    """The function of torch's C ABI that runs work on its threads."""
    # A symbol is also looked up in a library's dependencies, here libtorch_cpu.
    return ctypes.CDLL(torch._C.__file__).torch_parallel_for


@cache
def let_threads_survive_forks() -> None:
    """GNU's OpenMP would wait in a child for threads that only the parent has. So they end before
    each fork, and each process starts its own when it next needs them."""
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))


def write_mark(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is replaced, or written to in a way that autograd sees."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def is_transforming() -> bool:
    """Whether a `torch.func` transform is active."""
    return torch._C._are_functorch_transforms_active()


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_dispatch_watched() -> bool:
    """Whether a dispatch mode, a transform or a tracer needs to see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or is_transforming() or torch._C._is_tracing()


def dispatch_modes() -> list[Any]:
    return _get_current_dispatch_mode_stack()


def is_batched_gradient(grad: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_tracers_tensor(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torch._subclasses.")


def forbids_graph_breaks() -> bool:
    """Call it only while `torch.compile` is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without waiting for it. On a GPU a later call raises the error."""
    torch._assert_async(condition, message)


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which this tensor does not keep from being used again."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), own.device, own.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def hooks_of(module: nn.Module) -> Iterator[Callable[..., Any]]:
    members = vars(module)
    for hooks in _HOOKS:
        if members[hooks]:
            yield from members[hooks].values()


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, it keeps a child that stands in two places."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return tensor._version
