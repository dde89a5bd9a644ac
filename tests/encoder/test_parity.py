"""`BertModel` against transformers' own, in outputs and in gradients."""

import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast import BertModel, accelerate
from tests import needs
from tests.backends import FP32, TARGETS
from tests.encoder.pairs import (
    TOLERANCE,
    assert_agree,
    assert_agree_at_full_size,
    batch,
    grads_of,
    results,
    tiny_pair,
)
from tests.models import BERT_BASE, randomised, tiny_config

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")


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
@pytest.mark.slow
def test_bert_base(device):
    with needs.download(BERT_BASE):
        stock = transformers.BertModel.from_pretrained(BERT_BASE).to(device)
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


@given(
    rows=st.integers(1, 9).flatmap(lambda n: st.lists(st.integers(0, 2**n - 1), min_size=1)),
    family=st.sampled_from(["bert", "roberta", "xlm-roberta"]),
    heads=st.integers(1, 3),
    head_size=st.sampled_from([4, 8, 26]),
    mask_dtype=st.sampled_from([torch.long, torch.bool, torch.float32]),
    has_types=st.booleans(),
    is_exact=st.booleans(),
)
def test_any_shape_mask_and_token_types(
    rows, family, heads, head_size, mask_dtype, has_types, is_exact
):
    torch.manual_seed(0)
    mask = torch.tensor([*rows, 1])[:, None] >> torch.arange(max(*rows, 1).bit_length()) & 1
    config = tiny_config(family, hidden_size=heads * head_size, num_attention_heads=heads)
    stock = randomised(transformers.AutoModel.from_config(config)).eval()
    ours, inputs = (
        accelerate(copy.deepcopy(stock), exact_padding=is_exact),
        batch(mask.to(mask_dtype)),
    )
    if not has_types:
        del inputs["token_type_ids"]
    assert_agree(ours, stock, inputs, everywhere=is_exact)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [1, 0, 0, 1]], ids=["left padding", "a hole"])
def test_kept_tokens_have_their_columns_and_the_pooler_reads_the_first(mask):
    assert_agree(*tiny_pair(), batch([mask, [1, 1, 1, 0]]))


@pytest.mark.parametrize("target", [each.param() for each in TARGETS if each.dtype == FP32])
def test_exact_padding_on_every_back_end(target, monkeypatch):
    ours, stock = (model.to(target.device) for model in tiny_pair())
    ours.exact_padding = True
    target.force(monkeypatch)
    inputs = batch([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 0, 0]], target.device)
    assert_agree(ours, stock, inputs, everywhere=True)


def test_padded_positions_get_attention_dropout():
    ours, _ = tiny_pair(tiny_config(hidden_dropout_prob=0, num_hidden_layers=1))
    inputs = batch([[0] + [1] * 30])
    assert not torch.equal(*(ours.train()(**inputs).pooler_output for _ in range(2)))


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
    checkpointed, inputs = copy.deepcopy(plain), batch([[1, 1, 1, 1], [0, 1, 1, 0]])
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
