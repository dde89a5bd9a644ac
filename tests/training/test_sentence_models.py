"""A sentence-transformers model stays itself, through training, `embed` and export."""

import json

import numpy as np
import pytest
import sentence_transformers as sbert
import torch
from sentence_transformers.sentence_transformer import modules
from typer.testing import CliRunner

from minbert_fast import InputError
from minbert_fast.cli import app
from tests.models import ROOT, randomised
from tests.training.own import notes, table

pytestmark = pytest.mark.filterwarnings("ignore::minbert_fast.errors.TruncationWarning")
TEXTS = ["A film.", "the man is a dog", "Dog " * 40]
STILL, CLOSE = {"lr": 0, "max_steps": 1}, {"atol": 1e-5, "rtol": 1e-4}
PROMPTS = {"prompts": {"query": "is a ", "passage": "the "}, "default_prompt_name": "passage"}
CLASSES = table({"man": 20, "dog": 20, "film": 20})
PAIRS = CLASSES.assign(other=CLASSES.text[::-1].tolist(), label=[0.5, 1, 4] * 20)


@pytest.fixture
def source(tiny_bert, tmp_path):
    def source(
        mode="mean", layers=(), encoder=tiny_bert, lower_case=False, pools_prompt=True, **options
    ):
        first = modules.Transformer(str(encoder), max_seq_length=16, do_lower_case=lower_case)
        pooling = modules.Pooling(32, mode, include_prompt=pools_prompt)
        model = sbert.SentenceTransformer(
            modules=[first, pooling, *layers], device="cpu", **options
        )
        model.save(folder := str(tmp_path / "source"), create_model_card=False)
        return folder, model

    return source


def dense_layers():
    first = randomised(modules.Dense(32, 12))
    return [first, modules.Dense(12, 7, bias=False, activation_function=None), modules.Normalize()]


@pytest.mark.parametrize("pools_prompt", [True, False])
@pytest.mark.parametrize("mode", ["cls", modules.Pooling.POOLING_MODES[::-1]], ids=["cls", "all"])
def test_every_pooling_gives_its_vectors(train, source, mode, pools_prompt):
    folder, stock = source(mode, pools_prompt=pools_prompt, **PROMPTS)
    run = train(CLASSES, model=folder, **STILL)
    for name in (None, "query"):
        expected = stock.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose(run.predictor.embed(TEXTS, prompt_name=name), expected, **CLOSE)
        again = sbert.SentenceTransformer(str(run.folder / "model"))
        np.testing.assert_allclose(again.encode(TEXTS, prompt_name=name), expected, **CLOSE)


def test_lower_casing_is_kept(train, source, tiny_roberta):
    folder, _ = source(encoder=tiny_roberta)
    with open(f"{folder}/sentence_bert_config.json", "w") as file:
        json.dump({"max_seq_length": 12, "do_lower_case": True}, file)
    expected = sbert.SentenceTransformer(folder).encode(TEXTS)
    np.testing.assert_allclose(
        train(CLASSES, model=folder, **STILL).predictor.embed(TEXTS), expected, **CLOSE
    )


@pytest.mark.parametrize("config", [None, ROOT / "configs/zero3.json"])
def test_its_layers_train_and_are_exported(train, source, tmp_path, config):
    folder, stock = source(layers=dense_layers(), **PROMPTS)
    settings = {"keep_best": False} | ({"tasks.task.head": "cosine"} if config else {})
    model = train(
        PAIRS, settings, text=["text", "other"], model=folder, lr=1e-2, max_steps=3, config=config
    ).predictor
    exec(model.export(tmp_path / "stock"), names := {})
    exported = names["model"]
    assert exported.max_seq_length == 16 and exported.prompts["query"] == "is a "
    assert not torch.equal(exported[2].linear.weight.cpu(), stock[2].linear.weight.cpu())
    np.testing.assert_allclose(exported.encode(TEXTS), model.embed(TEXTS), **CLOSE)
    (ours,) = model.predict([("How do I swim?", "How can I learn to swim?")])
    assert names["prediction"] == pytest.approx(ours, rel=1e-3)


def test_a_classifier_reads_its_vectors(train, source, tmp_path):
    folder, _ = source(layers=dense_layers(), **PROMPTS)
    model = train(CLASSES, model=folder, lr=1e-3, max_steps=3).predictor
    model.export(tmp_path / "stock")
    logits = sbert.SentenceTransformer(str(tmp_path / "stock")).encode(
        TEXTS, convert_to_tensor=True
    )
    np.testing.assert_allclose(logits.softmax(1).cpu(), model.probabilities(TEXTS), **CLOSE)
    assert model.embed(TEXTS).shape == (3, 7)


@pytest.mark.parametrize("head", [None, "cosine", "dot-product"])
@pytest.mark.parametrize("threshold", [0.01, 0.999])
def test_a_pairs_threshold_is_in_the_exports_program(train, source, tmp_path, head, threshold):
    folder, _ = source(layers=[modules.Normalize()])
    settings = {"tasks.task.threshold": threshold, "tasks.task.head": head}
    model = train(
        PAIRS.assign(label=[0, 1] * 30), settings, text=["text", "other"], model=folder, **STILL
    ).predictor
    exec(model.export(tmp_path / "stock"), names := {})
    (ours,) = model.predict([("How do I swim?", "How can I learn to swim?")])
    assert names["prediction"] == ours and (head == "cosine" or ours == (threshold < 0.5))


def test_a_config_keeps_its_head_and_embed_still_gives_the_models_vectors(train, source):
    folder, stock = source(layers=dense_layers())
    model = train(CLASSES, model=folder, config={"minbert": {}}, **STILL).predictor
    np.testing.assert_allclose(model.embed(TEXTS), stock.encode(TEXTS), **CLOSE)
    assert model.embed(TEXTS, "task").shape == (3, 32)
    with pytest.raises(InputError, match="prompts go with the pooling sentence"):
        model.embed(TEXTS, "task", "query")


def test_the_command_takes_a_prompts_name(train, source, tmp_path):
    folder, stock = source(**PROMPTS)
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    model, vectors = train(CLASSES, model=folder, **STILL).folder / "model", tmp_path / "out.npy"
    command = ["embed", str(model), str(texts), f"--output={vectors}", "--prompt-name"]
    assert "cut 1 row to 16 tokens" in CliRunner().invoke(app, [*command, "query"]).stderr
    np.testing.assert_allclose(np.load(vectors), stock.encode(TEXTS, prompt_name="query"), **CLOSE)
    assert "no prompt named other; it has" in CliRunner().invoke(app, [*command, "other"]).stderr


def test_a_module_that_is_not_known_is_named(train, source):
    folder, _ = source(layers=[modules.LayerNorm(32)])
    said = notes(train(CLASSES, model=folder, **STILL))
    assert "Not kept: the sentence-transformers modules" in said and "LayerNorm" in said
