"""Judges a kernel by a plain formula, with a tolerance that the formula's own rounding sets."""

import torch

from minbert_fast.ops import dropout

SEED = 7


def dropout_factors(rate, rows, width, like):
    """The factors that the first op after `torch.manual_seed(SEED)` applies."""
    if rate == 0:
        return 1.0
    torch.manual_seed(SEED)
    seed = dropout.draw_seed(rate, like.device)
    kept = dropout.keep_mask(seed, rate, rows.to(like.device), width)
    return (kept.double() / (1 - rate)).to(like.dtype)


def random_gradient(out):
    generator = torch.Generator().manual_seed(1)
    # Values that every dtype holds exactly, so that all three runs get the same gradient.
    grad = torch.randint(-64, 65, out.shape, generator=generator) / 32
    out.backward(grad.to(out))


def summed(out):
    out.sum().backward()


def transposed_gradient(out):
    random_gradient(out.transpose(0, -1))


def results(function, inputs, backward, dtype=None):
    leaves = [(x if dtype is None else x.to(dtype)).detach().requires_grad_() for x in inputs]
    torch.manual_seed(SEED)
    out = function(*leaves)
    backward(out)
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def assert_matches(kernel, formula, inputs, backward=random_gradient):
    """The output and every gradient may be off by twice the formula's error in the same precision,
    plus a floor: one rounding to the dtype, and a few in the fp32 arithmetic before it."""
    dtype = min((x.dtype for x in inputs), key=lambda dtype: dtype.itemsize)
    exact = results(formula, inputs, backward, torch.float64)
    rounded = results(formula, inputs, backward, dtype)
    actual = results(kernel, inputs, backward)
    for i, (got, near, want) in enumerate(zip(actual, rounded, exact, strict=True)):
        name = f"gradient of input {i - 1}" if i else "output"
        assert got.shape == want.shape, name
        floor = (torch.finfo(dtype).eps / 2 + 4 * torch.finfo(torch.float32).eps) * want.abs().max()
        allowed = 2 * (near.double() - want).abs().max() + floor
        error = (got.double() - want).abs().max()
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"
