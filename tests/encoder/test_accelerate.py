"""`accelerate` on transformers' task models."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

from minbert_fast import BertModel, FallbackWarning, accelerate, restore
from minbert_fast.errors import InputError
from tests.encoder.pairs import TOLERANCE, batch, grads_of
from tests.models import randomised, tiny_config

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 0]])
EVERYWHERE = torch.arange(15).view(3, 5) % 2
SPANS = {"start_positions": torch.tensor([1, 0, 2]), "end_positions": torch.tensor([3, 1, 3])}
TARGETS = {
    "SequenceClassification": {"labels": torch.tensor([1, 0, 1])},
    "TokenClassification": {"labels": EVERYWHERE.masked_fill(MASK == 0, -100)},
    "TokenClassification, labels on padding": {"labels": EVERYWHERE},
    "MaskedLM": {"labels": EVERYWHERE.masked_fill(MASK == 0, -100)},
    "MaskedLM, labels on padding": {"labels": EVERYWHERE},
    "QuestionAnswering": SPANS,
}


def build(head, family="bert"):
    auto = getattr(transformers, f"AutoModelFor{head.split(',')[0]}")
    return randomised(auto.from_config(tiny_config(family))).eval()


def assert_same_loss_and_gradients(ours, stock, *args, **inputs):
    losses = [model(*args, **inputs)[0] for model in (ours, stock)]
    sum(losses).backward()
    torch.testing.assert_close(*losses, **TOLERANCE)
    torch.testing.assert_close(grads_of(ours), grads_of(stock), **TOLERANCE)


def skips_padding(model):
    return not model.base_model(**batch(MASK)).last_hidden_state[1, 2:].any()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("head", TARGETS)
def test_losses_and_gradients(head, family, packed_calls):
    stock = build(head, family)
    ours = accelerate(copy.deepcopy(stock))
    assert_same_loss_and_gradients(ours, stock, **batch(MASK), **TARGETS[head])
    assert packed_calls == [MASK.sum()] * 2
    assert skips_padding(ours) == (head != "QuestionAnswering")


def test_multiple_choice_and_pretraining():
    choices = {name: each[None] for name, each in batch(MASK).items()}
    pretraining = batch(MASK) | {"next_sentence_label": torch.tensor([0, 1, 0])}
    for head, inputs in (
        ("MultipleChoice", choices | {"labels": torch.tensor([2])}),
        ("PreTraining", pretraining | {"labels": EVERYWHERE}),
    ):
        stock = build(head)
        assert_same_loss_and_gradients(accelerate(copy.deepcopy(stock)), stock, **inputs)


def test_positional_labels():
    stock = build("TokenClassification")
    arguments = *batch(MASK).values(), None, None, EVERYWHERE
    assert_same_loss_and_gradients(accelerate(copy.deepcopy(stock)), stock, *arguments)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_sentence_head_with_embeddings_for_input(family):
    stock, embeds = build("SequenceClassification", family), torch.randn(3, 5, 32)
    inputs = {"inputs_embeds": embeds, "attention_mask": MASK} | TARGETS["SequenceClassification"]
    assert_same_loss_and_gradients(accelerate(copy.deepcopy(stock)), stock, **inputs)


@pytest.mark.parametrize("watched", ["bert", "bert.pooler", None])
def test_a_sentence_head_computes_every_token_for_whoever_looks(watched):
    stock, inputs, seen = build("SequenceClassification"), batch(MASK), []
    for model in (accelerate(copy.deepcopy(stock)), stock):
        if watched is None:
            seen.append(model(**inputs, output_hidden_states=True).hidden_states[-1])
            continue
        model.get_submodule(watched).register_forward_hook(
            lambda _, args, output: seen.append((output if watched == "bert" else args)[0])
        )
        model(**inputs)
    torch.testing.assert_close(*(each[MASK == 1] for each in seen), **TOLERANCE)


class OwnLoss(transformers.BertForTokenClassification):
    def forward(self, **inputs):
        return (self.classifier(self.bert(**inputs)[0]).logsumexp(1).sum(),)


def test_a_token_head_with_its_own_forward_gets_padded_positions():
    stock = randomised(OwnLoss(tiny_config())).eval()
    assert_same_loss_and_gradients(accelerate(copy.deepcopy(stock)), stock, **batch(MASK))


def test_a_head_that_was_wrapped_before_gets_padded_positions():
    stock = build("MaskedLM")
    ours = copy.deepcopy(stock)
    ours.forward = torch.autocast("cpu", enabled=False)(ours.forward)
    assert_same_loss_and_gradients(accelerate(ours), stock, **batch(MASK), labels=EVERYWHERE)


def test_other_models_of_transformers_get_padded_positions():
    sizes = tiny_config().to_diff_dict() | {"model_type": "dpr"}
    stock = randomised(transformers.DPRReader(transformers.DPRConfig(**sizes))).eval()
    ours, ids = accelerate(copy.deepcopy(stock)), batch(MASK)["input_ids"]
    torch.testing.assert_close(*(model(ids, MASK)[:] for model in (ours, stock)), **TOLERANCE)


def test_every_encoder_in_a_users_module():
    towers = nn.ModuleList([build("MaskedLM", "roberta").roberta, BertModel(tiny_config())])
    assert all(map(skips_padding, accelerate(towers)))
    assert not any(map(skips_padding, accelerate(towers, exact_padding=True)))


class Unmasked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return (self.inner(**inputs)[0].mean(1).square().sum(),)


@pytest.mark.parametrize("head", [None, "TokenClassification"])
def test_a_users_module_gets_padded_positions_and_is_told(head, caplog):
    stock = Unmasked(build(head) if head else build("MaskedLM").bert)
    assert_same_loss_and_gradients(accelerate(copy.deepcopy(stock)), stock, **batch(MASK))
    assert "Unmasked may read them; if it does not, pass exact_padding=False" in caplog.text
    assert skips_padding(accelerate(stock, exact_padding=False).inner)


def test_a_sentence_head_in_a_users_module_computes_no_padding(monkeypatch):
    stock = nn.Sequential(build("SequenceClassification"))
    monkeypatch.setattr("minbert_fast.encoder.padded.Onlookers", None)
    ours, inputs = accelerate(copy.deepcopy(stock)), batch(MASK[:2])
    torch.testing.assert_close(ours[0](**inputs).logits, stock[0](**inputs).logits, **TOLERANCE)


def test_a_head_that_is_patched_later_gets_padded_positions(monkeypatch):
    stock = build("TokenClassification")
    ours = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(type(stock), "forward", OwnLoss.forward)
    assert_same_loss_and_gradients(ours, stock, **batch(MASK))


def test_a_pipeline_that_returns_every_state(tiny_bert):
    extract, texts = transformers.pipeline("feature-extraction", tiny_bert), ["a", "a man is"]
    before, after = extract(texts, batch_size=2), accelerate(extract)(texts, batch_size=2)
    torch.testing.assert_close(after, before, **TOLERANCE)


def test_it_works_in_place_twice_and_backwards(tmp_path):
    model, inputs = build("SequenceClassification"), batch(MASK)
    before, params = model(**inputs).logits, list(model.parameters())
    assert accelerate(accelerate(model)) is model and skips_padding(model)
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert skips_padding(pickle.loads(pickle.dumps(model)))
    model.save_pretrained(tmp_path)
    assert model.config.architectures == ["BertForSequenceClassification"]
    held = model.forward, model.bert.forward
    assert restore(model) is model
    assert type(model) is transformers.BertForSequenceClassification
    assert type(model.bert) is transformers.BertModel
    assert torch.equal(model(**inputs).logits, before) and torch.equal(held[0](**inputs)[0], before)
    assert held[1](**inputs).last_hidden_state.all()
    assert b"minbert" not in pickle.dumps(model)


def test_a_pipeline(tiny_bert, packed_calls):
    fill, texts = transformers.pipeline("fill-mask", tiny_bert), ["a [MASK]", "the [MASK] is good"]
    before, after = fill(texts, batch_size=2), accelerate(fill)(texts, batch_size=2)
    scores = (
        [{each["token"]: each["score"] for each in row} for row in x] for x in (before, after)
    )
    torch.testing.assert_close(*scores, **TOLERANCE)
    assert packed_calls


class Altered(transformers.BertModel):
    def forward(self, ids):
        return 2 * super().forward(ids)[0]


def test_refusals_name_the_model_and_change_nothing():
    other = transformers.AlbertModel(tiny_config("albert"))
    mixed = nn.ModuleList([transformers.BertModel(tiny_config()), Altered(tiny_config())])
    for model, cause in (
        (other, "AlbertModel: it holds no BERT"),
        (nn.Sequential(other), r"Sequential \(AlbertModel\)"),
        (mixed, "Altered: it has its own forward"),
        ("bert-base-uncased", "got a str"),
    ):
        with pytest.raises(InputError, match=cause):
            accelerate(model)
    assert type(mixed[0]) is transformers.BertModel


def test_a_wrapped_encoder_says_that_it_stays_slow():
    model = transformers.BertModel(tiny_config())
    model.forward = torch.no_grad()(model.forward)
    with pytest.warns(FallbackWarning, match="forward is wrapped"):
        accelerate(model)
