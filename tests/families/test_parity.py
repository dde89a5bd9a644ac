"""Every family against transformers' own, under `accelerate`."""

import copy

import pytest
import torch
import transformers

from minbert_fast import FallbackWarning, accelerate
from tests import needs
from tests.encoder.pairs import TOLERANCE, assert_agree, batch, grads_of, results
from tests.families.models import stock_model
from tests.models import tiny_config

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
# Its rows are longer than the small ModernBERT's window, and so is their padding.
MASK = [[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1, 0]]
GAPPED = [[1, 1, 1, 1, 1], [0, 1, 1, 0, 1]]


def inputs_for(family, mask=MASK):
    return {name: x for name, x in batch(mask).items() if name in family.inputs}


def pair(family, head="", is_exact=None, **config):
    stock = stock_model(family.model_type, head, **config)
    return accelerate(copy.deepcopy(stock), exact_padding=is_exact), stock


@pytest.mark.parametrize("is_exact", [False, True])
def test_states_and_gradients(family, is_exact):
    assert_agree(*pair(family, is_exact=is_exact), inputs_for(family), everywhere=is_exact)


def test_texts_of_several_blocks(family):
    """MPNet's buckets widen with the distance, up to 128."""
    window = {"local_attention": 40} if family.model_type == "modernbert" else {}
    mask = (torch.arange(150) < torch.tensor([[150], [67]])).long()
    assert_agree(*pair(family, max_position_embeddings=160, **window), inputs_for(family, mask))


def test_padding_between_tokens(family):
    models, inputs = pair(family), inputs_for(family, GAPPED)
    if family.model_type not in ("mpnet", "modernbert"):
        return assert_agree(*models, inputs)
    with pytest.warns(FallbackWarning, match="padding between its tokens"):
        assert_agree(*models, inputs)


@pytest.mark.parametrize("activation", ["relu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"])
def test_other_activations(family, activation):
    assert_agree(*pair(family, **{family.activation_key: activation}), inputs_for(family))


def test_padding_is_not_computed(family):
    states = pair(family)[0](**inputs_for(family)).last_hidden_state
    assert states[1, :2].all() and not states[1, 2:].any()


def test_token_types_from_a_tokenizer_keep_the_packed_path(family):
    assert_agree(*pair(family), batch(MASK))


def test_arguments_by_position_and_every_layers_states(family):
    models = pair(family)
    width = models[1].get_input_embeddings().embedding_dim
    given = {"inputs_embeds": torch.randn(2, 5, width), "position_ids": torch.arange(3, 8)[None]}
    arguments = [given.get(name) for name in family.inputs]
    ours, theirs = (model(*arguments, output_hidden_states=True) for model in models)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(dict(ours), dict(theirs), **TOLERANCE)


def assert_same_loss(models, inputs):
    outcomes = []
    for model in models:
        (loss := model(**inputs).loss).backward()
        outcomes.append((loss, grads_of(model)))
    torch.testing.assert_close(*outcomes, **TOLERANCE)


@pytest.mark.parametrize(
    ("head", "shape"),
    [("SequenceClassification", [3]), ("TokenClassification", [3, 7]), ("MaskedLM", [3, 7])],
)
def test_a_stock_heads_loss_and_gradients(family, head, shape):
    """The token heads have labels on padding too."""
    models = pair(family, f"For{head}")
    assert_same_loss(models, inputs_for(family) | {"labels": torch.randint(2, shape)})
    assert not getattr(models[0].base_model, "exact_padding", False)


def test_question_answering(family):
    spans = {"start_positions": torch.tensor([2, 0, 3]), "end_positions": torch.tensor([5, 1, 4])}
    assert_same_loss(pair(family, "ForQuestionAnswering"), inputs_for(family) | spans)


def test_multiple_choice(family):
    inputs = {name: torch.stack([x, x.flip(0)]) for name, x in inputs_for(family).items()}
    assert_same_loss(pair(family, "ForMultipleChoice"), inputs | {"labels": torch.tensor([2, 0])})


def test_dropout_is_applied_wherever_stock_applies_it(family):
    """A rate of 1 draws nothing, so the two must agree."""
    ours, stock = (
        model.train() for model in pair(family, **dict.fromkeys(family.dropout_keys, 1e-9))
    )
    inputs = inputs_for(family)
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = ours.get_submodule(name).p = 1.0
            (states, _), (expected, _) = (results(model, inputs) for model in (ours, stock))
            torch.testing.assert_close(states, expected, **TOLERANCE, msg=name)
            module.p = ours.get_submodule(name).p = 0.0


@pytest.mark.slow
def test_the_gradient_of_a_gradient(family):
    def penalty_gradients(model):
        weights = [x for name, x in model.named_parameters() if "pooler" not in name]
        states = model(**inputs).last_hidden_state[inputs["attention_mask"] == 1]
        grads = torch.autograd.grad(states.sin().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), weights)

    inputs = inputs_for(family, MASK[:2])
    found = map(penalty_gradients, pair(family, attn_implementation="eager"))
    torch.testing.assert_close(*found, **TOLERANCE)


def test_int8_and_bf16_stay_near_fp32(family):
    (ours, stock), inputs = pair(family), inputs_for(family)

    def error():
        found, exact = (
            torch.cat([x.flatten() for x in results(model, inputs)[1].values()]).float()
            for model in (ours, stock)
        )
        return (found - exact).norm() / exact.norm()

    ours.forward = torch.autocast("cpu", torch.bfloat16)(ours.forward)
    assert 1e-4 < error() < 0.05
    del ours.forward
    accelerate(ours, precision="int8")
    assert 1e-4 < error() < 0.05


def test_lora_on_every_linear_layer(family):
    peft, stock = needs.package("peft"), stock_model(family.model_type)
    stock = peft.get_peft_model(
        stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ).eval()
    assert_agree(accelerate(copy.deepcopy(stock)), stock, inputs_for(family))


def test_the_tree_leaves_no_module_unwatched(family):
    model = pair(family)[0]
    for name, module in model.named_modules():
        if name and "pooler" not in name and not isinstance(module, torch.nn.ModuleList):
            with (
                module.register_forward_hook(lambda *_: None),
                pytest.warns(FallbackWarning, match=f"because {name} has a hook"),
            ):
                model(**inputs_for(family))


def test_the_dropout_keys_cover_every_rate(family):
    family.set_dropout(config := tiny_config(family.model_type), 0.3)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    rates = {each.p for each in model.modules() if isinstance(each, torch.nn.Dropout)}
    assert rates == {family.head_dropout(config)} == {0.3}
    assert {layer.attention.rate for layer in family.view(model.base_model).layers} == {0.3}


def test_the_longest_sequence_is_the_models(family):
    stock = stock_model(family.model_type)
    longest = family.longest_sequence(stock.config)
    assert stock(torch.full((1, longest), 7)).last_hidden_state.isfinite().all()
    if family.view(stock).embeddings.positions is None:
        assert longest == stock.config.max_position_embeddings
        return
    with pytest.raises((IndexError, RuntimeError)):
        stock(torch.full((1, longest + 1), 7))


def test_the_masked_word_head_is_the_models(family):
    stock, ids = stock_model(family.model_type, "ForMaskedLM"), torch.randint(2, 100, (1, 6))
    transform, bias = family.word_predictor(stock)
    states = transform(stock.base_model(ids).last_hidden_state)
    logits = states @ family.view(stock.base_model).words.weight.T + bias
    torch.testing.assert_close(logits, stock(ids).logits)
