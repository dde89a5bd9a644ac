"""Runs AdamW's update, and the gradient norm, on the best kernel that each tensor can use."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from minbert_fast.errors import warn_fallback
from minbert_fast.ops import abi, backend, modes, native
from minbert_fast.ops.rows import widened
from minbert_fast.optim import sparse, tables
from minbert_fast.optim.update import MOMENTS, STATE_TENSORS, Update, coefficients_of


def apply(updates: Sequence[Update], grad_scale: Tensor | float) -> None:
    """Steps every parameter, with its gradient times `grad_scale`."""
    batches: dict[tuple[torch.device, torch.dtype, str], list[Update]] = defaultdict(list)
    for update in map(_strided, updates):
        batches[update.param.device, update.param.dtype, _unreadable(update)].append(update)
    for (device, dtype, unreadable), batch in batches.items():
        choice = backend.choose_optimizer(device, dtype)
        if choice.has_kernels and unreadable:
            warn_fallback(f"FusedAdamW is using torch's AdamW kernel for {unreadable}")
        if not choice.has_kernels or unreadable:
            whole = list(map(_with_every_row, batch))
            _reference(whole, grad_scale, fused=device.type == "cuda" and not unreadable)
            continue
        # The list keeps any copied gradient alive while the kernel holds its address.
        batch = [
            x if x.grad.is_contiguous() else x._replace(grad=x.grad.contiguous()) for x in batch
        ]
        dense = [update for update in batch if update.rows is None]
        if choice.name == backend.TRITON:
            tables.apply(dense, _on_device(grad_scale, device))
        elif choice.name == backend.CUDA:
            _launch_cuda(_table(dense), grad_scale, device)
        else:
            native.cpu_library().minbert_adamw(_table(dense), len(dense), float(grad_scale))
        for update in batch:
            if update.rows is not None:
                moments = [update.state[kind] for kind in MOMENTS if kind in update.state]
                sparse.step(_table([update])[0], update.rows, moments, float(grad_scale))
        # Autograd, and any cached copy of a weight, cannot see a write through a raw pointer.
        written = [each.param for each in batch] + [each.state["exp_avg"] for each in dense]
        torch.autograd.graph.increment_version(written)


def _strided(update: Update) -> Update:
    if not update.grad.is_sparse:
        return update
    if not sparse.holds_whole_rows(update.grad):
        return update._replace(grad=update.grad.to_dense())
    summed = update.grad.coalesce()
    return update._replace(grad=summed.values(), rows=summed.indices()[0])


def _with_every_row(update: Update) -> Update:
    if update.rows is None:
        return update
    grad = update.grad.new_zeros(update.param.shape).index_copy_(0, update.rows, update.grad)
    return update._replace(grad=grad, rows=None)


def _unreadable(update: Update) -> str:
    """What a kernel could not read through a raw pointer, if anything."""
    param, grad, state, *_ = update
    held = [state[name] for name in STATE_TENSORS if name in state]
    for tensor in (param, grad, *held):
        if not modes.is_plain(tensor):
            return modes.describe(tensor)
    if not param.is_contiguous():
        return "non-contiguous parameters"
    if grad.dtype != param.dtype and grad.dtype not in backend.DTYPES.get(param.device.type, ()):
        return f"{grad.dtype} gradients of {param.dtype} parameters"
    dtype = state_dtype(param)
    for tensor in held:
        if tensor.dtype != dtype or not tensor.is_contiguous():
            return "a state that was replaced"
    return ""


def state_dtype(param: Tensor) -> torch.dtype:
    return _widened(param.dtype)


@cache
def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    """A float64 scalar on the first tensor's device. It does not wait for a GPU."""
    batches: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for given in tensors:
        tensor = given.coalesce().values() if given.is_sparse else given
        plain = tensor.contiguous() if modes.is_plain(tensor) else _whole_norm(tensor)
        batches[plain.device, plain.dtype].append(plain)
    totals = []
    for (device, dtype), batch in batches.items():
        if device.type == "cpu" and backend.choose_optimizer(device, dtype).name == backend.CPU:
            entries = (abi.SizedArray(native.array(each), each.numel()) for each in batch)
            table = (abi.SizedArray * len(batch))(*entries)
            total = native.cpu_library().minbert_sum_of_squares(table, len(table))
            totals.append(torch.tensor(total, dtype=torch.float64, device=device))
        else:
            norms = torch._foreach_norm(batch, 2, _widened(dtype))
            lengths = torch.stack(norms).double()
            totals.append(lengths @ lengths)
    first, *others = totals or [torch.zeros((), dtype=torch.float64, device="cpu")]
    return sum((each.to(first.device) for each in others), first)


def _whole_norm(tensor: Any) -> Tensor:
    """Of a tensor subclass, as a plain tensor. A DTensor's covers every rank's shard."""
    norm = torch.linalg.vector_norm(widened(tensor))
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm.as_subclass(Tensor)


def clip_scale(norm: Tensor, max_norm: float) -> Tensor:
    """The factor that `torch.nn.utils.clip_grad_norm_` applies."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def _table(updates: Sequence[Update]) -> Any:
    """Of updates in which nothing is `_unreadable`. On a GPU, this loop decides a step's time."""
    rows, codes = [], abi.DTYPE_CODES
    for update, coefficients in zip(updates, coefficients_of(updates), strict=True):
        param, grad, *rest = update.addresses()
        arrays = param, codes[update.param.dtype], grad, codes[update.grad.dtype]
        rows.append(abi.ADAMW_TENSOR.pack(*arrays, *rest, update.param.numel(), *coefficients))
    return (abi.AdamWTensor * len(rows)).from_buffer_copy(b"".join(rows))


def _launch_cuda(table: Any, grad_scale: Tensor | float, device: torch.device) -> None:
    scale = _on_device(grad_scale, device)
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream().cuda_stream
        error = native.cuda_library(device).minbert_cuda_adamw(
            table, len(table), native.pointer(scale), stream
        )
    if error:
        raise RuntimeError(f"FusedAdamW's CUDA kernel did not start: {error.decode()}")


def _on_device(scale: Tensor | float, device: torch.device) -> Tensor | None:
    if isinstance(scale, Tensor):
        return scale.to(device, torch.float32)
    return None if scale == 1.0 else torch.full((), scale, dtype=torch.float32, device=device)


def _reference(batch: Sequence[Update], grad_scale: Tensor | float, fused: bool) -> None:
    """torch's own AdamW on the master weights: its fused kernel where that runs."""
    first = batch[0].param
    fused = fused and first.is_floating_point()
    scale = grad_scale
    if isinstance(scale, Tensor):
        scale = scale.to(first.device, batch[0].state["exp_avg"].dtype)
    by_group: dict[int, list[Update]] = defaultdict(list)
    for update in batch:
        by_group[id(update.group)].append(update)
    for updates in by_group.values():
        group, states = updates[0].group, [update.state for update in updates]
        mastered = [
            (each.param, each.state["master"]) for each in updates if "master" in each.state
        ]
        for param, master in mastered:
            master.copy_(torch.where(master.to(param.dtype) == param, master, param))
        steps = [update.step - 1 for update in updates]
        earlier_steps = torch.tensor(steps, dtype=torch.float32, device="cpu")
        grads = [x.grad.to(x.state["exp_avg"].dtype).contiguous() for x in updates]
        torch_adamw(
            [update.state.get("master", update.param) for update in updates],
            list(torch._foreach_mul(grads, scale)) if fused else [x * scale for x in grads],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
            list(earlier_steps.to(first.device if fused else "cpu", non_blocking=True)),
            fused=fused,
            has_complex=first.is_complex(),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=float(group["lr"]),
            **{key: group[key] for key in ("amsgrad", "weight_decay", "eps", "maximize")},
        )
        for param, master in mastered:
            param.copy_(master)
