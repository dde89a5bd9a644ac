"""What only ModernBERT's config can ask for."""

import pytest
import torch
from transformers.models.modernbert import modeling_modernbert

from minbert_fast import FallbackWarning, accelerate
from minbert_fast.encoder import structure
from minbert_fast.families import FAMILIES
from minbert_fast.ops import _recomputed
from tests.encoder.pairs import TOLERANCE, assert_agree, results
from tests.families.test_parity import assert_same_loss, inputs_for, pair

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
FAMILY = FAMILIES["modernbert"]
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), True)


def rotations(**scaling):
    kinds = ("full_attention", "sliding_attention")
    return {"rope_parameters": {kind: {"rope_theta": 100.0, **scaling} for kind in kinds}}


@pytest.mark.parametrize(
    "config",
    [BIASES, rotations(rope_type="linear", factor=2.0), rotations(rope_type="yarn", factor=2.0)],
)
def test_biases_and_scaled_rotations(config):
    assert_agree(*pair(FAMILY, **config), inputs_for(FAMILY))


def test_a_classifier_on_the_mean():
    models = pair(FAMILY, "ForSequenceClassification", classifier_pooling="mean")
    assert_same_loss(models, inputs_for(FAMILY) | {"labels": torch.tensor([0, 1, 1])})


def test_what_takes_the_stock_computation(monkeypatch):
    inputs = inputs_for(FAMILY)
    with pytest.warns(FallbackWarning, match="its rope_type is dynamic"):
        assert_agree(*pair(FAMILY, **rotations(rope_type="dynamic", factor=2.0)), inputs)
    with pytest.warns(FallbackWarning, match="has no token in its window"):
        assert_agree(*pair(FAMILY, is_exact=True, attn_implementation="eager"), inputs, True)
    masks = dict.fromkeys(("full_attention", "sliding_attention"))
    with pytest.warns(FallbackWarning, match="an input is a dict"):
        pair(FAMILY)[0](inputs["input_ids"], masks)
    monkeypatch.setattr(modeling_modernbert, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k))
    with pytest.warns(FallbackWarning, match="apply_rotary_pos_emb is patched"):
        assert_agree(*pair(FAMILY), inputs)


def kept_bytes(model, inputs):
    sizes = {}

    def keep(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model(**inputs)
    assert output.last_hidden_state.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("config", [{}, BIASES])
def test_a_long_batch_keeps_less_and_gets_the_same_gradients(monkeypatch, precision, config):
    rates = dict.fromkeys(FAMILY.dropout_keys, 0.1)
    model = accelerate(pair(FAMILY, **rates, **config)[0], precision=precision).train()
    inputs, outcomes, sizes = inputs_for(FAMILY), [], []
    for fewest in (10**6, 1):
        monkeypatch.setattr(_recomputed, "_FEWEST_TOKENS", fewest)
        torch.manual_seed(0)
        outcomes.append(results(model, inputs))
        sizes.append(kept_bytes(model, inputs))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert sizes[1] < sizes[0]


def test_a_long_batch_has_a_second_derivative(monkeypatch):
    def second(model):
        words = model.get_input_embeddings().weight
        loss = model(torch.arange(1, 8)[None]).last_hidden_state.sin().mean()
        (grad,) = torch.autograd.grad(loss, words, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), list(model.parameters()))

    monkeypatch.setattr(_recomputed, "_FEWEST_TOKENS", 1)
    torch.testing.assert_close(*map(second, pair(FAMILY, attn_implementation="eager")), **TOLERANCE)


@pytest.mark.parametrize("name", ["ModernBertRotaryEmbedding", "ModernBertMLP"])
def test_no_grad_is_harmless_only_around_the_angles(name, monkeypatch):
    kind = getattr(modeling_modernbert, name)
    monkeypatch.setattr(kind, "forward", torch.no_grad()(kind.forward))
    assert structure.is_shipped(kind) == ("Rotary" in name)
