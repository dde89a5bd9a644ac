"""Every family against transformers' own, through each way of using the package."""

import copy

import pytest
import torch
import transformers

from minbert_fast import FallbackWarning, Predictor, accelerate
from minbert_fast.errors import InputError
from minbert_fast.families import FAMILIES
from tests import needs
from tests.encoder.pairs import TOLERANCE, assert_agree, batch, grads_of
from tests.families.others import OTHERS
from tests.models import randomised, tiny_config
from tests.training.jobs import EXACT, Run
from tests.training.plain import assert_trains_as_plain_pytorch

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
MASK = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 0, 1]]


@pytest.fixture(params=[*FAMILIES, *OTHERS])
def family(request, monkeypatch):
    for name, other in OTHERS.items():
        monkeypatch.setitem(FAMILIES, name, other)
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    return FAMILIES[request.param]


def stock_model(family, head="", **config):
    auto = getattr(transformers, f"AutoModel{head}")
    return randomised(auto.from_config(tiny_config(family.model_type, **config))).eval()


def inputs_for(family):
    return {name: x for name, x in batch(MASK).items() if name in family.inputs}


@pytest.fixture
def run(family, tiny_bert, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    tokenizer.model_input_names = [x for x in tokenizer.model_input_names if x in family.inputs]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(folder := tmp_path / "start")
    config = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    stock_model(family, "ForMaskedLM", **config).save_pretrained(folder)
    return Run(folder, tmp_path / "run", config=None, is_fixed=True)


@pytest.mark.parametrize("is_exact", [False, True])
def test_states_and_gradients(family, is_exact):
    stock = stock_model(family)
    ours = accelerate(copy.deepcopy(stock), exact_padding=is_exact)
    assert_agree(ours, stock, inputs_for(family), everywhere=is_exact)


def test_padding_is_not_computed(family):
    states = accelerate(stock_model(family))(**inputs_for(family)).last_hidden_state
    assert states[1, :2].all() and not states[1, 2:].any()


def test_arguments_by_position_and_every_layers_states(family):
    stock = stock_model(family)
    given = {"inputs_embeds": torch.randn(2, 5, 32), "position_ids": torch.arange(3, 8)[None]}
    arguments = [given.get(name) for name in family.inputs]
    ours, theirs = (
        model(*arguments, output_hidden_states=True)
        for model in (accelerate(copy.deepcopy(stock)), stock)
    )
    assert type(ours) is type(theirs)
    torch.testing.assert_close(dict(ours), dict(theirs), **TOLERANCE)


@pytest.mark.parametrize(
    ("head", "shape"),
    [("SequenceClassification", [3]), ("TokenClassification", [3, 5]), ("MaskedLM", [3, 5])],
)
def test_a_stock_heads_loss_and_gradients(family, head, shape):
    stock = stock_model(family, f"For{head}")
    inputs, results = inputs_for(family) | {"labels": torch.randint(2, shape)}, []
    for model in (accelerate(copy.deepcopy(stock)), stock):
        (loss := model(**inputs).loss).backward()
        results.append((loss, grads_of(model)))
    torch.testing.assert_close(*results, **TOLERANCE)


def test_the_tree_leaves_no_module_unwatched(family):
    model = accelerate(stock_model(family, num_hidden_layers=1))
    for part in family.parts:
        for name, module in model.get_submodule(part).named_modules(prefix=part):
            if not isinstance(module, torch.nn.ModuleList):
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


def test_the_longest_sequence_is_the_models(family):
    stock = stock_model(family)
    longest = family.longest_sequence(stock.config)
    assert stock(torch.full((1, longest), 7)).last_hidden_state.isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        stock(torch.full((1, longest + 1), 7))


def test_the_masked_word_head_is_the_models(family):
    stock, ids = stock_model(family, "ForMaskedLM"), torch.randint(2, 100, (1, 6))
    transform, bias = family.word_predictor(stock)
    states = transform(stock.base_model(ids).last_hidden_state)
    logits = states @ family.view(stock.base_model).embeddings.words.weight.T + bias
    torch.testing.assert_close(logits, stock(ids).logits)


def test_training_with_layer_wise_rates_equals_plain_pytorch(run):
    settings = {"minbert.tasks.sts.head": "cosine", "minbert.activation_checkpointing": True}
    assert_trains_as_plain_pytorch(run.but(EXACT | settings).train())


def test_a_checkpoint_that_lacks_a_layer_is_refused(run):
    config = transformers.AutoConfig.from_pretrained(run.model)
    config.num_hidden_layers += 1
    config.save_pretrained(run.model)
    with pytest.raises(InputError, match="they would be random"):
        run.prepare()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_predicts_as_we_do(run):
    library = needs.package("sentence_transformers")
    ours = Predictor(run.but({"minbert.layers": 1}, "run").train().output / "model")
    ours.export(folder := run.output / "stock", "sts")
    pairs = [("A man is cooking.", "A dog runs."), ("Yes.", "How do I learn to swim?")]
    theirs = library.CrossEncoder(str(folder)).predict(pairs)
    assert theirs == pytest.approx(ours.predict(pairs, "sts"), abs=1e-4)


def test_a_pooler_that_the_family_lacks_is_refused(family, run):
    run = run.but({"minbert.tasks.sst.pooling": "pooler"})
    if hasattr(stock_model(family), "pooler"):
        assert "bert.pooler.dense.weight" in run.prepare().plans[0].trainable
    else:
        with pytest.raises(InputError, match="has no pooler; choose"):
            run.prepare()
