"""Weights that are packed once give transformers' results, on every unit and for every family."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers

from minbert_fast import FallbackWarning, accelerate, families, restore
from minbert_fast.encoder import frozen
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.ops import Packing
from minbert_fast.ops.cpu import units
from tests import needs
from tests.encoder.pairs import TOLERANCE, batch
from tests.families.models import stock_model
from tests.ops.units import every_unit, using

pytestmark = pytest.mark.skipif(
    units.for_frozen_weights(torch.float32) is None, reason="this processor has no fp32 unit"
)
# Neither width is a whole number of tiles, and the second takes several slabs.
ODD = {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 830}
FEW, MANY = [1, 5, 2, 19], [33, 60, 7, 41, 1, 58, 23] * 3
# The relative error of a token's state. fp32's is far smaller than any misplaced term's.
ERRORS = {torch.float32: 1e-5, torch.bfloat16: 0.02, torch.int8: 0.04}
MASK = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]


@pytest.fixture(params=every_unit(*ERRORS))
def precision(request):
    unit, precision = request.param
    with using(unit):
        yield precision


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def texts_of(lengths):
    return [torch.randint(2, 100, (length,)) for length in lengths]


def encoded(packed, texts, rows=None):
    model = packed.encoder.module
    family, ids = families.of_config(model.config), torch.cat(texts)
    positions = torch.cat([family.default_positions(model, x[None]).flatten() for x in texts])
    tokens = PackedTokens(ids, torch.zeros_like(ids), positions, Packing(map(len, texts)))
    return packed.encode(tokens, rows)


def assert_near(model, precision, lengths):
    texts = texts_of(lengths)
    ours = encoded(frozen.FrozenEncoder(families.view(model), precision), texts)
    stock = torch.cat([model(text[None])[0][0] for text in texts])
    assert ((ours - stock).norm(dim=1) / stock.norm(dim=1)).max() < ERRORS[precision]


@pytest.mark.parametrize("lengths", [FEW, MANY], ids=["shared", "in blocks"])
def test_every_unit(precision, lengths):
    assert_near(stock_model("bert", num_hidden_layers=1, **ODD), precision, lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("lengths", [FEW, MANY], ids=["shared", "in blocks"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family(name, lengths, dtype):
    assert_near(stock_model(name), dtype, lengths)


@pytest.mark.parametrize("activation", ["relu", "gelu_new"])
def test_other_activations(activation):
    assert_near(stock_model("bert", hidden_act=activation), torch.float32, FEW)
    assert_near(stock_model("modernbert", hidden_activation=activation), torch.float32, FEW)


def test_a_text_has_the_same_bits_alone_in_any_batch_and_on_any_threads(precision):
    packed = frozen.FrozenEncoder(families.view(stock_model("bert")), precision)
    texts, threads = texts_of(MANY[:10]), torch.get_num_threads()
    together = encoded(packed, texts)
    assert torch.equal(torch.cat([encoded(packed, [text]) for text in texts]), together)
    rows = torch.tensor([200, 0, 7, 7])
    assert torch.equal(encoded(packed, texts, rows), together[rows])
    try:
        torch.set_num_threads(threads + 5)
        assert torch.equal(encoded(packed, texts), together)
    finally:
        torch.set_num_threads(threads)


def test_int8_spares_a_huge_feature_and_zero_weights():
    model = stock_model("bert", **ODD)
    model.embeddings.LayerNorm.bias[3] = 1000
    for layer in model.encoder.layer:
        layer.attention.self.key.weight[:, 3] = layer.attention.self.query.weight[:, 3] = 0
        layer.attention.self.value.weight[:, 3] *= 1e-3
        layer.intermediate.dense.weight[5] = layer.output.dense.weight[:, 9] = 0
        layer.attention.output.LayerNorm.weight[4] = 0
    assert_near(model, torch.int8, FEW)


def test_a_weight_that_is_not_finite_shows(precision):
    model = stock_model("bert")
    model.encoder.layer[1].output.dense.weight[3, 4] = torch.nan
    packed = frozen.FrozenEncoder(families.view(model), precision)
    assert encoded(packed, texts_of(FEW)).isnan().all()


def test_no_row_outside_the_batch_reaches_the_kernel():
    packed = frozen.FrozenEncoder(families.view(stock_model("bert")), torch.float32)
    with pytest.raises(IndexError, match="of 3 tokens"):
        encoded(packed, texts_of([3]), torch.tensor([3]))
    assert encoded(packed, texts_of([3]), torch.zeros(0, dtype=torch.long)).shape == (0, 32)


def test_no_weight_of_another_shape_reaches_the_kernel():
    model = stock_model("bert")
    model.encoder.layer[1].output.dense = torch.nn.Linear(40, 32)
    assert "shapes" in frozen.obstacle(families.view(model), torch.float32)


class TestAccelerate:
    @pytest.fixture
    def packings(self, monkeypatch):
        made, original = [], frozen.FrozenEncoder
        monkeypatch.setattr(frozen, "FrozenEncoder", lambda *x: made.append(x) or original(*x))
        return made

    @pytest.fixture
    def model(self):
        return accelerate(stock_model("bert", "ForSequenceClassification"), frozen=True)

    def assert_as_stock(self, model):
        inputs, stock = batch(MASK), restore(copy.deepcopy(model))
        torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, **TOLERANCE)

    def test_it_packs_once(self, model, packings):
        for _ in range(3):
            self.assert_as_stock(model)
        assert len(packings) == 1
        self.assert_as_stock(accelerate(model, frozen=False))
        self.assert_as_stock(restore(accelerate(model, frozen=True)))
        assert len(packings) == 1

    def test_a_change_that_torch_records_is_followed(self, model):
        self.assert_as_stock(model)
        model.load_state_dict(stock_model("bert", "ForSequenceClassification").state_dict())
        self.assert_as_stock(model)
        model.bert.encoder.layer[0].output.dense = torch.nn.Linear(48, 32)
        self.assert_as_stock(model)
        model.resize_token_embeddings(120, mean_resizing=False).weight.mul_(-1)
        self.assert_as_stock(model)

    def test_training_is_as_before_and_any_update_is_followed(self, model):
        self.assert_as_stock(model)
        with torch.enable_grad():
            model(**batch(MASK)).logits.square().sum().backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        self.assert_as_stock(model)

    def test_it_is_pickled_without_the_copy(self, model, packings):
        self.assert_as_stock(model)
        self.assert_as_stock(pickle.loads(pickle.dumps(model)))
        assert len(packings) == 2

    def test_in_int8_and_in_bf16_weights(self, model, packings):
        inputs = batch(MASK)
        exact = model.bert(**inputs)[0][0]
        for each in (accelerate(copy.deepcopy(model), precision="int8"), model.bfloat16()):
            states = each.bert(**inputs)[0][0]
            assert (
                states.dtype == each.dtype
                and F.cosine_similarity(states.float(), exact).min() > 0.999
            )
        assert [x[1] for x in packings][:2] == [torch.float32, torch.int8]

    def test_it_says_where_it_has_no_effect(self, model):
        with pytest.warns(FallbackWarning, match="frozen has no effect with .* hidden states"):
            model(**batch(MASK), output_hidden_states=True)
        with pytest.warns(FallbackWarning, match="no effect, because padded positions"):
            accelerate(model.bert, exact_padding=True)(**batch(MASK))

    @pytest.mark.slow
    def test_lora_is_not_left_out(self):
        peft = needs.package("peft")
        settings = peft.LoraConfig(init_lora_weights=False)
        model = peft.get_peft_model(stock_model("bert", "ForSequenceClassification"), settings)
        with pytest.warns(FallbackWarning, match="LoRA wraps its layers; merge them first"):
            self.assert_as_stock(accelerate(model.eval(), frozen=True))

    @pytest.mark.slow
    def test_a_sentence_transformer(self, tiny_bert, packings):
        model = needs.package("sentence_transformers").SentenceTransformer(str(tiny_bert))
        assert isinstance(model[0].auto_model, transformers.BertModel)
        expected = model.encode(texts := ["a man", "the dog is a film"])
        found = accelerate(model, frozen=True).encode(texts)
        torch.testing.assert_close(found, expected, **TOLERANCE)
        assert len(packings) == 1
