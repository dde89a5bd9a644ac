"""`accelerate(model, precision="int8")`."""

import copy
import csv
import pickle

import pytest
import torch
import transformers

from minbert_fast import FallbackWarning, InputError, accelerate, restore
from minbert_fast.ops import _linear
from tests import needs
from tests.encoder.pairs import batch, results, tiny_pair
from tests.models import BERT_BASE, REAL_DATA, needs_real_data

MASK = [[1] * 9, [1] * 4 + [0] * 5, [1] * 7 + [0] * 2]
MAX_ERROR = 0.08


def int8_pair():
    _, stock = tiny_pair()
    return accelerate(copy.deepcopy(stock), precision="int8"), stock


def error(actual, expected):
    a, b = (torch.cat([x.flatten() for x in each]).double() for each in (actual, expected))
    return float(((a - b).norm() / b.norm()).detach())


def assert_near(ours, stock, inputs, **options):
    both = (results(model, inputs, **options) for model in (ours, stock))
    for actual, expected in zip(*both, strict=True):
        assert 1e-4 < error(actual.values(), expected.values()) < MAX_ERROR


def states(model, inputs):
    return model(**inputs).last_hidden_state


@pytest.fixture
def precisions(monkeypatch):
    """Of each of our products."""
    seen, multiply = [], _linear.multiply

    def noted(left, right, precision, *args, **kwargs):
        seen.append(precision)
        return multiply(left, right, precision, *args, **kwargs)

    monkeypatch.setattr(_linear, "multiply", noted)
    return seen


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("exact_padding", [False, True])
def test_every_product_is_in_int8_and_near_stocks(precisions, monkeypatch, backend, exact_padding):
    monkeypatch.setenv("MINBERT_BACKEND", backend)
    ours, stock = int8_pair()
    assert_near(
        accelerate(ours, exact_padding=exact_padding), stock, batch(MASK), everywhere=exact_padding
    )
    assert precisions == [torch.int8] * 2 * 4 * 3  # Layers, their linear layers, their products.


def test_the_weights_and_the_outputs_stay_in_fp32():
    ours, stock = int8_pair()
    outputs, grads = results(ours, batch(MASK))
    assert {x.dtype for x in (outputs | grads).values()} == {torch.float32}
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert ours.config.to_dict() == stock.config.to_dict()


def test_it_is_off_unless_asked_for(precisions):
    for model in tiny_pair():
        accelerate(model)(**batch(MASK))
    assert torch.int8 not in precisions


@pytest.mark.parametrize(
    "undo", [lambda x: accelerate(x, precision="auto"), lambda x: accelerate(restore(x))]
)
def test_it_can_be_turned_off(undo):
    (ours, stock), inputs = int8_pair(), batch(MASK)
    assert torch.equal(states(undo(ours), inputs), states(accelerate(stock), inputs))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_it(copied):
    (ours, _), inputs = int8_pair(), batch(MASK)
    assert torch.equal(states(copied(ours), inputs), states(ours, inputs))


def test_a_texts_states_do_not_depend_on_its_batch():
    (ours, _), inputs = int8_pair(), batch(MASK)
    alone = {name: values[1:2, :4] for name, values in inputs.items()}
    assert torch.equal(states(ours, inputs)[1:2, :4], states(ours, alone))


def test_a_seed_fixes_the_gradient_with_activation_checkpointing_too():
    (ours, _), inputs, outcomes = int8_pair(), batch(MASK), []
    for _ in range(2):
        torch.manual_seed(1)
        outcomes.append(results(ours.train(), inputs))
        ours.gradient_checkpointing_enable()
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_under_autocast_and_in_bf16():
    ours, stock = int8_pair()
    inputs = batch(MASK)
    expected = results(stock, inputs)[1].values()
    with torch.autocast("cpu"):
        assert error(results(ours, inputs)[1].values(), expected) < MAX_ERROR
    assert error(results(ours.bfloat16(), inputs)[1].values(), expected) < MAX_ERROR


def test_torch_compile_keeps_it():
    (ours, _), inputs = int8_pair(), batch(MASK)
    expected = results(ours, inputs)
    ours.compile(backend="aot_eager")
    torch.testing.assert_close(results(ours, inputs), expected)


@pytest.mark.parametrize("wrapped", [["query", "value"], ["dense"]])
def test_loras_layers_stay_in_floating_point_and_say_so(wrapped):
    peft = needs.package("peft")
    config = peft.LoraConfig(target_modules=wrapped, init_lora_weights=False)
    stock = peft.get_peft_model(tiny_pair()[1], config).eval()
    with pytest.warns(FallbackWarning, match="LoRA wraps multiply in floating point"):
        assert_near(accelerate(copy.deepcopy(stock), precision="int8"), stock, batch(MASK))


def test_a_model_in_float64_stays_in_it_and_says_so():
    (ours, stock), inputs = int8_pair(), batch([[1] * 5])
    with pytest.warns(FallbackWarning) as caught:
        torch.testing.assert_close(states(ours.double(), inputs), states(stock.double(), inputs))
    assert any("not in int8, because it was given torch.float64" in str(x.message) for x in caught)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_device_is_refused_and_the_model_is_left_as_it_was(device):
    model = tiny_pair()[1].to(device)
    with pytest.raises(InputError, match=f"int8 runs only on a CPU, and this model is on {device}"):
        accelerate(model, precision="int8")
    assert type(model) is transformers.BertModel


@pytest.mark.gpu
def test_a_model_that_then_moves_to_a_gpu_is_refused():
    with pytest.raises(InputError, match="int8 runs only on a CPU"):
        int8_pair()[0].cuda()(**batch(MASK, "cuda"))


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match="precision is 'int4'; expected"):
        accelerate(tiny_pair()[1], precision="int4")


def test_a_sparse_table_gets_stocks_sparse_gradient(packed_calls):
    (ours, stock), inputs = tiny_pair(), batch(MASK)
    inputs["input_ids"][0, :3] = torch.tensor([0, 7, 7])  # The padding row, and a repeated one.
    grads = []
    for model in (ours, stock):
        model.embeddings.word_embeddings.sparse = True
        grads.append(results(model, inputs)[1]["embeddings.word_embeddings.weight"])
    assert packed_calls and grads[0].is_sparse
    torch.testing.assert_close(*(grad.to_dense() for grad in grads), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@needs_real_data
def test_bert_bases_gradient_on_32_sentences():
    with needs.download(BERT_BASE):
        tokenizer = transformers.AutoTokenizer.from_pretrained(BERT_BASE)
        model = transformers.BertForSequenceClassification.from_pretrained(BERT_BASE, num_labels=5)
    with (REAL_DATA / "cs224n/ids-sst-train.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))[:32]
    inputs = tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([int(row["sentiment"]) for row in rows])

    def gradient():
        return torch.autograd.grad(model(**inputs, labels=labels).loss, list(model.parameters()))

    expected = gradient()
    accelerate(model, precision="int8")
    assert error(gradient(), expected) < MAX_ERROR
