"""torch's transforms, second derivatives and stand-in tensors give what they give with stock."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from minbert_fast import BertModel, FallbackWarning
from tests.encoder.pairs import TOLERANCE, batch, grads_of, tiny_pair
from tests.models import tiny_config

MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])
EAGER = {"attn_implementation": "eager"}  # Stock SDPA has no tangent and no second derivative.
EMBEDS, TANGENT = torch.randn(2, 2, 3, 32, generator=torch.Generator().manual_seed(0))


def pooled(model):
    return lambda x, mask=MASK: model(inputs_embeds=x, attention_mask=mask).pooler_output


def jvp(model):
    return func.jvp(pooled(model), (EMBEDS,), (TANGENT,))


def dual(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(pooled(model)(forward_ad.make_dual(EMBEDS, TANGENT)))[:]


def grad(model):
    return func.grad(lambda x: pooled(model)(x).sum())(EMBEDS)


def per_example_gradients(model):
    def loss(weights, x):
        return func.functional_call(model, weights, (), {"inputs_embeds": x[None]})[1].sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), EMBEDS)


@pytest.mark.parametrize("transform", [jvp, dual, grad, per_example_gradients])
def test_a_transform_takes_the_stock_path(transform):
    ours, stock = tiny_pair(tiny_config(**EAGER))
    with pytest.warns(FallbackWarning, match="is active"):
        torch.testing.assert_close(transform(ours), transform(stock), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("context", "has_mask"),
    [(lambda: torch.device("meta"), False), (FakeTensorMode, False), (FakeTensorMode, True)],
)
def test_tensors_without_values_give_shapes(context, has_mask):
    with context(), pytest.warns(FallbackWarning, match="meta|Fake"):
        ids = torch.ones(2, 3, dtype=torch.long)
        model = BertModel(tiny_config(**EAGER))
        assert model(ids, ids if has_mask else None).last_hidden_state.shape == (2, 3, 32)


def test_another_default_device_leaves_the_packed_path():
    (ours, stock), inputs = tiny_pair(), batch([[0, 1, 1], [1, 1, 0]])
    with torch.device("meta"):
        found = ours(**inputs).pooler_output
    torch.testing.assert_close(found, stock(**inputs).pooler_output, **TOLERANCE)


@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
def test_a_gradient_penalty():
    models, inputs = tiny_pair(tiny_config(**EAGER)), batch(MASK)
    for model in models:
        loss = model(**inputs).pooler_output.square().sum()
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().mean() for each in grads).backward()
    torch.testing.assert_close(*map(grads_of, models), **TOLERANCE)


def test_a_differentiable_backward_pass_replays_the_dropout():
    model, inputs = tiny_pair()[0].train(), batch(MASK)
    loss, params = model(**inputs).pooler_output.square().sum(), list(model.parameters())
    grads = [
        torch.autograd.grad(loss, params, retain_graph=True, create_graph=x) for x in (True, False)
    ]
    torch.testing.assert_close(*grads, **TOLERANCE)


def test_a_vectorised_jacobian():
    found = [
        torch.autograd.functional.jacobian(pooled(model), EMBEDS, vectorize=True)
        for model in tiny_pair(tiny_config(**EAGER))
    ]
    torch.testing.assert_close(*found, **TOLERANCE)
