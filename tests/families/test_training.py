"""Every family through the trainer, `Predictor` and export."""

import numpy as np
import pytest
import torch
import transformers

from minbert_fast import Predictor, train
from minbert_fast.errors import InputError
from minbert_fast.training import stepping
from tests import needs
from tests.families.models import run_from, stock_model
from tests.models import sample_rows
from tests.training.jobs import EXACT, launch
from tests.training.plain import assert_trains_as_plain_pytorch
from tests.training.scenarios import MLM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning"),
]
ROWS = [{"text": text, "label": int(label) % 3} for text, label in sample_rows("ids-sst-train.csv")]
TEXTS = [row["text"] for row in ROWS[:9]]
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "type_vocab_size": 0}
POOLINGS = {"minbert.tasks.sts.head": "cosine", "minbert.tasks.quora.pooling": "max"}


@pytest.fixture
def run(family, tiny_bert, tmp_path):
    return run_from(family.model_type, tiny_bert, tmp_path)


def stock_probabilities(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return (
            model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1).numpy()
        )


def test_training_with_layer_wise_rates_equals_plain_pytorch(run):
    settings = POOLINGS | {"minbert.activation_checkpointing": True}
    assert_trains_as_plain_pytorch(run.but(EXACT | settings).train())


def test_masked_words_in_int8(run):
    run = run.but(MLM | {"minbert.precision": "int8"}).train()
    assert run.metrics["train"]["precision"] == "int8" and np.isfinite(run.logged("loss")).all()


def test_a_checkpoint_that_lacks_a_layer_is_refused(run):
    config = transformers.AutoConfig.from_pretrained(run.model)
    config.num_hidden_layers += 1
    if hasattr(config, "layer_types"):
        config.layer_types.append(config.layer_types[0])
    config.save_pretrained(run.model)
    with pytest.raises(InputError, match="they would be random"):
        run.prepare()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_of_fewer_layers_predicts_as_we_do(run):
    library = needs.package("sentence_transformers")
    ours = Predictor(run.but({"minbert.layers": 1}, "run").train().output / "model")
    ours.export(folder := run.output / "stock", "sts")
    pairs = [("A man is cooking.", "A dog runs."), ("Yes.", "How do I learn to swim?")]
    theirs = library.CrossEncoder(str(folder)).predict(pairs)
    assert theirs == pytest.approx(ours.predict(pairs, "sts"), abs=1e-4)


def test_with_no_settings_the_export_is_the_familys_own_classifier(run):
    done = train(ROWS, model=run.model, output=run.output, max_steps=3)
    done.predictor.export(folder := run.output / "stock")
    expected = done.predictor.probabilities(TEXTS)
    np.testing.assert_allclose(stock_probabilities(folder), expected, atol=1e-5)


def assert_keeps_the_stock_head(run):
    done = train(ROWS, model=run.model, output=run.output, max_steps=1, lr=0, precision="fp32")
    found = done.predictor.probabilities(TEXTS)
    np.testing.assert_allclose(found, stock_probabilities(run.model), atol=1e-5)


def test_a_stock_classifiers_head_is_kept(family, tiny_bert, tmp_path):
    head = "ForSequenceClassification"
    assert_keeps_the_stock_head(
        run_from(family.model_type, tiny_bert, tmp_path, head, num_labels=3)
    )


def test_modernberts_head_on_the_mean_is_kept_with_its_biases(tiny_bert, tmp_path):
    config = {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}
    head = "ForSequenceClassification"
    assert_keeps_the_stock_head(
        run_from("modernbert", tiny_bert, tmp_path, head, num_labels=3, **config)
    )


def test_a_pooler_that_the_family_lacks_is_refused(family, run):
    run = run.but({"minbert.tasks.sst.pooling": "pooler"})
    if hasattr(stock_model(family.model_type), "pooler"):
        assert "bert.pooler.dense.weight" in run.prepare().plans[0].trainable
    else:
        with pytest.raises(InputError, match="has no pooler; choose"):
            run.prepare()


def test_a_batch_of_long_texts_is_split_and_gives_the_same_step(tiny_bert, tmp_path, monkeypatch):
    run = run_from("modernbert", tiny_bert, tmp_path, max_position_embeddings=8192).but(EXACT)
    sizes, loss = [], stepping._Share.loss
    monkeypatch.setattr(stepping, "MOST_TOKENS", 50)
    monkeypatch.setattr(
        stepping._Share,
        "loss",
        lambda share, model: sizes.append(len(share.part)) or loss(share, model),
    )
    assert_trains_as_plain_pytorch(run.train())
    assert max(sizes) <= 4 and sum(sizes) == 6 * 8


@pytest.mark.parametrize("model_type", ["mpnet", "modernbert", "deberta-v2"])
def test_zero_3_on_two_ranks_equals_plain_pytorch(model_type, tiny_bert, tmp_path):
    """Each has weights outside its layers and its embeddings."""
    config = DEBERTA if model_type == "deberta-v2" else {}
    zero = {"zero_optimization.stage": 3, "zero_optimization.stage3_param_persistence_threshold": 0}
    run = run_from(model_type, tiny_bert, tmp_path, "", **config).but(EXACT | zero)
    done = launch(2, "train.py", *run.flags)
    assert done.returncode == 0, done.stderr[-4000:]
    assert_trains_as_plain_pytorch(run)


def test_deepspeeds_bf16_leaves_the_rotary_frequencies_whole(tiny_bert, tmp_path, monkeypatch):
    from minbert_fast.encoder import embedding

    dtypes, real = set(), embedding.cosines_and_sines
    monkeypatch.setattr(
        embedding, "cosines_and_sines", lambda x, at: dtypes.add(x.frequencies.dtype) or real(x, at)
    )
    settings = {"zero_optimization.stage": 2, "minbert.precision": "bf16"}
    run = run_from("modernbert", tiny_bert, tmp_path).but(settings).train()
    assert run.metrics["train"]["zero_stage"] == 2 and dtypes == {torch.float32}
