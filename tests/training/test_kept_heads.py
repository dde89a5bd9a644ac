"""A run goes on from the head that its starting model has."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from minbert_fast import InputError
from tests.models import ROOT, randomised
from tests.training.own import notes, table, trainer

THREE, STILL = {"film": 20, "man": 20, "dog": 20}, {"lr": 0, "max_steps": 1}
TEXTS = ["film film a", "man is a man", "the dog", "is is is"]


@pytest.fixture(scope="module")
def first(tiny_bert, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
        return trainer(tiny_bert, tmp_path_factory.mktemp("first"))(
            table(THREE), lr=1e-3, max_steps=5
        )


@pytest.fixture
def go_on(train, first):
    return lambda *args, **options: train(*args, model=first.folder / "model", **STILL | options)


def by_class(model):
    return dict(zip(model.classes(), model.probabilities(TEXTS).T, strict=True))


def assert_same_odds(ours, theirs, names):
    first, *others = names
    for name in others:
        np.testing.assert_allclose(
            ours[name] / ours[first], theirs[name] / theirs[first], rtol=1e-3
        )


@pytest.mark.parametrize("config", [None, ROOT / "configs/ds.json"])
def test_our_own_head_is_kept(go_on, first, config):
    run = go_on(table(THREE, seed=1), config=config)
    np.testing.assert_allclose(
        run.predictor.probabilities(TEXTS), first.predictor.probabilities(TEXTS), atol=1e-6
    )
    assert "task goes on from the head for task of" in notes(run)


def test_a_new_class_is_added_and_an_absent_one_stays(go_on, first):
    dev = table(THREE | {"is": 20}, seed=1)
    run = go_on(table({"is": 30, "man": 30}).replace("man", "Man"), dev=dev)
    ours = by_class(run.predictor)
    assert list(ours) == ["dog", "film", "Man", "is"]
    assert_same_odds(ours | {"man": ours["Man"]}, by_class(first.predictor), THREE)
    assert 'it gains "is"; it still has "dog", "film", with no examples' in notes(run)
    assert (run.predictor.predict(dev.text[dev.label == "is"]) == "is").mean() > 0.8


def test_stated_classes_win_and_the_lost_one_is_named(go_on, first):
    run = go_on(table({"man": 20, "dog": 20}), {"tasks.task.classes": ["man", "dog"]})
    assert_same_odds(by_class(run.predictor), by_class(first.predictor), ["man", "dog"])
    assert 'it loses "film"' in notes(run)


def test_two_classes_grow_into_three(train):
    two = train(table({"man": 20, "dog": 20}), **STILL)
    three = train(table(THREE), model=two.folder / "model", **STILL)
    assert_same_odds(by_class(three.predictor), by_class(two.predictor), ["man", "dog"])


def test_a_score_keeps_its_scale_and_a_threshold_stays(train):
    def scored(top):
        return table(THREE).assign(label=lambda x: x.label.map({"film": 1.5, "man": 5, "dog": top}))

    before = train(scored(10), **STILL)
    after = train(scored(12), model=before.folder / "model", **STILL)
    np.testing.assert_allclose(
        after.predictor.predict(TEXTS), before.predictor.predict(TEXTS), rtol=1e-4
    )
    assert "its scores run from 1.5 to 10" in notes(
        train(scored(900), model=before.folder / "model", **STILL)
    )
    two = train(data := table({"man": 20, "dog": 20}), {"tasks.task.threshold": 0.2}, **STILL)
    assert train(data, model=two.folder / "model", **STILL).predictor.threshold() == 0.2


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (table({"is": 9, "the": 9}), {}, 'its classes are "dog", "film", "man"'),
        (table(THREE).assign(label=np.linspace(0, 1, 60)), {}, "it gives 3 classes"),
        (
            table(THREE).assign(text2="a"),
            {"tasks.task.text": ["text", "text2"]},
            "it reads one text",
        ),
        (
            table(THREE),
            {"tasks.task.pooling": "mean"},
            "its pooling is cls, and the settings say mean",
        ),
        (table(THREE), {"tasks.task.keep_head": False}, "keep_head is false"),
        (table(THREE), {"layers": 1}, "layers leaves out the layer that it reads"),
    ],
)
def test_a_head_that_is_not_kept_is_named(go_on, first, data, settings, cause):
    assert f"Not kept: the head for task of {first.folder}/model: for task, {cause}" in notes(
        go_on(data, settings)
    )


def test_of_several_heads_the_one_that_suits_is_kept(train, run):
    several = run.train().output / "model"
    data = table({"man": 9, "dog": 9}).assign(other="a dog", label=[0, 1] * 9)
    said = notes(train(data, text=["text", "other"], model=several, **STILL))
    assert "task goes on from the head for quora" in said and said.count("Not kept") == 2


@pytest.fixture(params=["tiny_bert", "tiny_roberta"])
def stock(request, tmp_path):
    def stock(model_class=transformers.AutoModelForSequenceClassification, **options):
        folder = shutil.copytree(request.getfixturevalue(request.param), tmp_path / "stock")
        model = randomised(model_class.from_pretrained(folder, **options))
        model.save_pretrained(folder)

        def logits(*texts):
            inputs = transformers.AutoTokenizer.from_pretrained(folder)(
                *texts, padding=True, return_tensors="pt"
            )
            return model(**inputs).logits.detach()

        return folder, logits

    return stock


def test_a_stock_classifiers_classes_are_matched_by_name(train, stock):
    folder, logits = stock(id2label={0: "MAN", 1: "FILM", 2: "DOG"})
    theirs = dict(zip(["man", "film", "dog"], logits(TEXTS).softmax(1).T.numpy(), strict=True))
    assert_same_odds(by_class(train(table(THREE), model=folder, **STILL).predictor), theirs, THREE)


def test_labels_that_are_numbers_are_a_stock_classifiers_ids(train, stock):
    folder, logits = stock(id2label={0: "NEGATIVE", 1: "POSITIVE"})
    run = train(table({"man": 20}).assign(label=[0, 1] * 10), model=folder, **STILL)
    np.testing.assert_allclose(
        run.predictor.probabilities(TEXTS), logits(TEXTS).softmax(1), atol=1e-5
    )
    assert '"0" is its "NEGATIVE", "1" is its "POSITIVE"' in notes(run)


@pytest.mark.parametrize("labels", [[0, 1], [0.5, 40.0]], ids=["classes", "score"])
def test_a_reranker_ranks_as_it_did(train, stock, labels):
    folder, logits = stock(num_labels=1)
    data = table(THREE).assign(other=table(THREE, seed=1).text)
    theirs = logits(data.text.tolist(), data.other.tolist())[:, 0]
    data["label"] = np.where(theirs > theirs.median(), labels[1], labels[0])
    model = train(data, dev=data, text=["text", "other"], model=folder, **STILL).predictor
    if model.classes():
        return np.testing.assert_allclose(
            model.probabilities(data)[:, 1], torch.sigmoid(theirs), atol=1e-5
        )
    line = np.polyval(np.polyfit(theirs, data.label, 1), theirs)
    np.testing.assert_allclose(model.predict(data), line, atol=0.05)


def test_a_stock_head_for_another_job_is_named(train, stock):
    folder, _ = stock(transformers.AutoModelForTokenClassification)
    assert "ForTokenClassification of" in notes(train(table(THREE), model=folder, **STILL))


def test_a_config_that_names_a_head_that_is_not_there_is_refused(train, tiny_bert, tmp_path):
    folder = shutil.copytree(tiny_bert, tmp_path / "stock")
    named = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(THREE))}
    transformers.AutoConfig.from_pretrained(folder, **named).save_pretrained(folder)
    with pytest.raises(InputError, match=r"it lacks classifier\.bias.*keep_head"):
        train(table(THREE), model=folder)


def test_an_export_is_ordinary_and_goes_on_too(train, first, tmp_path):
    first.predictor.export(folder := tmp_path / "stock")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert (
        stock.bert.pooler.dense.weight.abs().max() > 0.5
        and stock.classifier.weight.abs().max() < 100
    )
    again = train(table(THREE), model=folder, **STILL).predictor
    np.testing.assert_allclose(
        again.probabilities(TEXTS), first.predictor.probabilities(TEXTS), atol=1e-5
    )


def test_an_export_has_a_card(train, tiny_bert, tmp_path):
    from huggingface_hub import ModelCard

    run = train(table(THREE).replace("dog", "<b>a|`b`"), **STILL)
    run.predictor.export(tmp_path / "stock")
    card = ModelCard.load(tmp_path / "stock/README.md")
    assert card.data.library_name == "transformers" and str(tiny_bert.parent) not in card.content
    for part in (
        f"from `{tiny_bert.name}`",
        "trained on 54 examples, and scored on 6 others",
        f"| accuracy | {run.metrics['dev']['task']['accuracy']:.3f} | 0.333 |",
        "| `` <b>a\\|`b` `` | 18 |",
    ):
        assert part in card.text
