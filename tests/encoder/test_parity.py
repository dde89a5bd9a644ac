"""`BertModel` against transformers' own, in outputs and in gradients."""

import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast import BertModel
from tests.backends import FP32, TARGETS
from tests.models import BERT_BASE, randomised, tiny_config

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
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


def results(model, inputs):
    """The outputs at real tokens, and the gradients of a fixed random projection of them."""
    output = model(**inputs)
    outputs = {"states": output.last_hidden_state[inputs["attention_mask"] != 0]}
    if output.pooler_output is not None:
        outputs["pooled"] = output.pooler_output
    rng = torch.Generator().manual_seed(0)
    loss = sum(
        (each * torch.randn(each.shape, generator=rng).to(each)).sum() / len(each)
        for each in outputs.values()
    )
    names, params = zip(*model.named_parameters(), strict=True)
    return outputs, dict(zip(names, torch.autograd.grad(loss, params), strict=True))


def assert_agree(ours, stock, inputs):
    torch.testing.assert_close(results(ours, inputs), results(stock, inputs), **TOLERANCE)


@pytest.mark.parametrize("target", [each.param() for each in TARGETS])
def test_a_whole_model_on_every_back_end(target, monkeypatch):
    ours, stock = (model.to(target.device, target.dtype) for model in tiny_pair())
    inputs = batch(torch.arange(20) < torch.tensor([[20], [1], [17]]), target.device)
    target.force(monkeypatch)
    if target.dtype == FP32:
        return assert_agree(ours, stock, inputs)

    def error(model):
        pairs = zip(results(model, inputs), exact, strict=True)
        return [sum((a[key] - b[key]).square().sum() for key in b).sqrt() for a, b in pairs]

    exact = results(copy.deepcopy(stock).double(), inputs)
    for own, peers in zip(error(ours), error(stock), strict=True):
        assert own <= 2 * peers


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bert_base(device):
    try:
        stock = transformers.BertModel.from_pretrained(BERT_BASE).to(device)
    except OSError:
        pytest.skip(f"{BERT_BASE} does not download here")
    # Its file has a "bert." prefix, and calls LayerNorm's tensors gamma and beta.
    ours = BertModel.from_pretrained(BERT_BASE).to(device)
    inputs = transformers.AutoTokenizer.from_pretrained(BERT_BASE)(
        ["A dull film.", "How do I learn to swim when I am afraid of deep water?", "Yes"],
        ["It never finds a pulse, though the cast tries hard.", "Can adults learn it?", "No"],
        padding=True,
        return_tensors="pt",
    ).to(device)
    assert_agree_at_full_size(ours, stock, inputs)


@pytest.mark.gpu
def test_random_weights_of_bert_bases_shape():
    ours = BertModel(transformers.BertConfig()).eval().cuda()
    stock = transformers.BertModel(transformers.BertConfig()).eval().cuda()
    stock.load_state_dict(ours.state_dict())
    inputs = batch(torch.arange(512) < torch.tensor([[512], [1], [25], [130]]), "cuda")
    assert_agree_at_full_size(ours, stock, inputs)


def assert_agree_at_full_size(ours, stock, inputs):
    (outputs, grads), (stock_outputs, stock_grads) = results(ours, inputs), results(stock, inputs)
    torch.testing.assert_close(outputs, stock_outputs, **TOLERANCE)
    for name, expected in stock_grads.items():
        # Outputs are of size 1. Gradients have no set size, so the absolute part follows theirs.
        scale = max(1.0, expected.abs().max().item())
        torch.testing.assert_close(grads[name], expected, atol=1e-5 * scale, rtol=1e-3)


@given(st.integers(1, 9).flatmap(lambda n: st.lists(st.integers(1, 2**n - 1), min_size=1)))
def test_any_mask(rows):
    torch.manual_seed(0)
    mask = torch.tensor(rows)[:, None] >> torch.arange(max(rows).bit_length()) & 1
    assert_agree(*tiny_pair(add_pooling_layer=False), batch(mask))


def test_a_hole_keeps_the_positions_after_it():
    assert_agree(*tiny_pair(), batch([[1, 0, 0, 1], [1, 1, 1, 0]]))


def test_position_ids():
    inputs = batch([[1, 1, 1], [1, 1, 0]]) | {"position_ids": torch.tensor([[9, 2, 40]])}
    assert_agree(*tiny_pair(), inputs)


def test_inputs_embeds_get_gradients():
    mask, embeds = torch.tensor([[1, 1, 1], [1, 1, 0]]), torch.randn(2, 3, 32, requires_grad=True)
    pooled = [m(inputs_embeds=embeds, attention_mask=mask).pooler_output for m in tiny_pair()]
    grads = [torch.autograd.grad(each.sum(), embeds) for each in pooled]
    torch.testing.assert_close((pooled[0], grads[0]), (pooled[1], grads[1]), **TOLERANCE)


def test_no_mask_hidden_states_and_tuples():
    ids = torch.randint(100, (2, 5))
    ours, stock = (m(ids, output_hidden_states=True, return_dict=False) for m in tiny_pair())
    torch.testing.assert_close(ours, stock, **TOLERANCE)


def test_padding_changes_nothing_and_reads_as_zero():
    ours, _ = tiny_pair()
    long = batch(torch.arange(40) < torch.tensor([[8], [3]]))
    short = ours(**{name: values[:, :8] for name, values in long.items()}).last_hidden_state
    states = ours(**long).last_hidden_state
    assert torch.equal(states[:, :8], short)
    assert not states[long["attention_mask"] == 0].any()


@pytest.mark.parametrize("first", [[1, 1, 0], [0, 0, 0]])
def test_rows_of_nothing_but_padding(first):
    ours, _ = tiny_pair()
    inputs = batch([first, [0, 0, 0]])
    output, alone = ours(**inputs), ours(**{name: values[:1] for name, values in inputs.items()})
    torch.testing.assert_close(output.last_hidden_state[:1], alone.last_hidden_state)
    output.pooler_output.sum().backward()
    assert all(each.isfinite().all() for each in (*output.values(), *grads_of(ours)))


def grads_of(model):
    return [param.grad for param in model.parameters()]


def test_autocast_is_as_exact_as_stock():
    ours, stock = tiny_pair()
    inputs = batch(torch.arange(20) < torch.tensor([[20], [9]]))
    exact = results(stock, inputs)[0]["states"]
    with torch.autocast("cpu", torch.bfloat16):
        (own, grads), (peers, _) = results(ours, inputs), results(stock, inputs)
    assert (own["states"] - exact).norm() <= 2 * (peers["states"] - exact).norm()
    assert {grad.dtype for grad in grads.values()} == {FP32}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_the_dropout(reentrant):
    plain = tiny_pair()[0].train()
    checkpointed, inputs = copy.deepcopy(plain), batch([[1, 1, 1, 1], [1, 1, 0, 0]])
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pooled = []
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        pooled.append(model(**inputs).pooler_output)
        pooled[-1].sum().backward()
    torch.testing.assert_close(grads_of(checkpointed), grads_of(plain))
    assert not torch.equal(plain(**inputs).pooler_output, pooled[0])


def test_no_copy_of_a_weight_goes_stale():
    (ours, _), (_, other) = tiny_pair(), tiny_pair()
    inputs = batch([[1, 1, 1]])
    ours(**inputs)
    for param, new in zip(ours.parameters(), other.parameters(), strict=True):
        param.data.copy_(new)
    assert_agree(ours, other, inputs)


@pytest.mark.parametrize(
    ("reason", "config", "mask", "options"),
    [
        ("the pooler reads the first position", {}, [[0, 0, 1, 1]], {}),
        ("its activation is relu", {"hidden_act": "relu"}, [[1, 1, 0]], {}),
        ("the model is a decoder", {"is_decoder": True}, [[1, 1, 0]], {}),
        ("output_attentions", {"attn_implementation": "eager"}, [[1]], {"output_attentions": True}),
    ],
)
def test_the_rest_takes_the_stock_path_with_a_warning(reason, config, mask, options):
    with pytest.warns(UserWarning, match=reason):
        assert_agree(*tiny_pair(tiny_config(**config)), batch(mask) | options)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", ["hook", "subclass"])
def test_a_changed_submodule_takes_effect(change):
    models = tiny_pair()
    for model in models:
        value = model.encoder.layer[1].attention.self.value
        if change == "hook":
            value.register_forward_hook(lambda module, args, output: 2 * output)
        else:
            value.__class__ = Doubled
    with pytest.warns(UserWarning, match=r"encoder\.layer\.1\.attention\.self\.value"):
        assert_agree(*models, batch([[1, 1, 0]]))
