"""Our encoder beside transformers' own, with the same weights."""

import copy

import torch
import transformers

from minbert_fast import BertModel
from tests.models import randomised, tiny_config

TOLERANCE = {"atol": 1e-5, "rtol": 1e-3}


def tiny_pair(config=None, **options):
    stock = randomised(transformers.BertModel(config or tiny_config(), **options)).eval()
    ours = BertModel(copy.deepcopy(stock.config), **options).eval()
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def batch(mask, device="cpu"):
    mask = torch.as_tensor(mask)
    ids, types = torch.randint(1, 100, mask.shape), torch.randint(2, mask.shape)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
    return {name: values.to(device) for name, values in inputs.items()}


def results(model, inputs, everywhere=False):
    """The outputs at real tokens, and the gradients of a fixed random projection of them."""
    output = model(**inputs)
    outputs = {"states": output.last_hidden_state[(inputs["attention_mask"] != 0) | everywhere]}
    if "pooler_output" in output:
        outputs["pooled"] = output.pooler_output
    rng = torch.Generator().manual_seed(0)
    loss = sum(
        (each * torch.randn(each.shape, generator=rng).to(each)).sum() / len(each)
        for each in outputs.values()
    )
    names, params = zip(
        *((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True
    )
    return outputs, dict(zip(names, torch.autograd.grad(loss, params), strict=True))


def assert_agree(ours, stock, inputs, everywhere=False):
    outcomes = (results(model, inputs, everywhere) for model in (ours, stock))
    torch.testing.assert_close(*outcomes, **TOLERANCE)


def assert_agree_at_full_size(ours, stock, inputs):
    (outputs, grads), (stock_outputs, stock_grads) = results(ours, inputs), results(stock, inputs)
    torch.testing.assert_close(outputs, stock_outputs, **TOLERANCE)
    for name, expected in stock_grads.items():
        # Outputs are of size 1. Gradients have no set size, so the absolute part follows theirs.
        scale = max(1.0, expected.abs().max().item())
        torch.testing.assert_close(grads[name], expected, atol=1e-5 * scale, rtol=1e-3)


def assert_as_near_to_float64_as_stock(ours, stock, inputs):
    """For a model whose own fp32 results are further from exact than TOLERANCE. The rule is the
    kernels': twice stock's error, plus a floor."""
    found, rounded, exact = (
        outputs | grads
        for outputs, grads in (
            results(x, inputs) for x in (ours, stock, copy.deepcopy(stock).double())
        )
    )
    for name, wanted in exact.items():
        if not name.endswith(".k.bias"):  # Its gradient is rounding noise alone.
            floor = 4 * torch.finfo(torch.float32).eps * wanted.norm()
            assert (found[name] - wanted).norm() <= 2 * (rounded[name] - wanted).norm() + floor, (
                name
            )


def grads_of(model):
    return [param.grad for param in model.parameters()]
