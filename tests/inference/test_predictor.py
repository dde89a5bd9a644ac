import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minbert_fast import Predictor
from minbert_fast.errors import InputError, TruncationWarning
from minbert_fast.inference.search import nearest
from tests import needs
from tests.inference.saved import SPECS, dev_examples, save_untrained

TEXTS, _ = dev_examples("sst")


def test_vectors_are_those_of_stock_transformers(model, predictor):
    inputs = transformers.AutoTokenizer.from_pretrained(model)(
        TEXTS, padding=True, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(model)(**inputs).last_hidden_state.detach()
    peaks = states.masked_fill(inputs["attention_mask"][..., None] == 0, -torch.inf).amax(1)
    np.testing.assert_allclose(predictor.embed(iter(TEXTS)), peaks, atol=1e-5, rtol=1e-3)
    np.testing.assert_allclose(predictor.embed(TEXTS, "sst"), states[:, 0], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("task", ["sst", "quora"])
def test_classes_probabilities_and_accuracy_agree(predictor, task):
    examples, labels = dev_examples(task)
    classes, probabilities = (
        predictor.predict(examples, task),
        predictor.probabilities(examples, task),
    )
    assert classes.dtype == np.int64 and (classes == probabilities.argmax(1)).all()
    labels = np.array(labels, dtype=int)
    scores = predictor.evaluate(examples, labels, task)
    assert {name: scores[name] for name in ("examples", "accuracy", "loss")} == {
        "examples": len(labels),
        "accuracy": np.mean(classes == labels),
        "loss": pytest.approx(-np.log(probabilities[range(len(labels)), labels]).mean(), rel=1e-4),
    }


def test_pearson_over_chunks(predictor):
    pairs, labels = dev_examples("sts")
    expected = np.corrcoef(predictor.predict(pairs, "sts"), np.array(labels, dtype=float))[0, 1]
    assert predictor.evaluate(pairs, labels, "sts")["pearson"] == pytest.approx(expected)
    assert predictor.evaluate(pairs, [0.1] * len(pairs), "sts")["pearson"] == 0


def test_no_examples_and_empty_texts(predictor):
    assert predictor.predict([], "sst").shape == (0,)
    assert predictor.probabilities([], "quora").shape == (0, 2)
    assert predictor.search([], predictor.embed([])).rows.shape == (0, 0)
    assert np.isfinite(predictor.predict([("", ""), ("a", " ")], "sts")).all()


def test_long_texts_are_cut_with_a_warning(predictor):
    with pytest.warns(TruncationWarning, match="cut 2 texts to 40 tokens"):
        first, second, _ = predictor.embed(["a " * 50, "a " * 99, "a"])
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_bf16_is_near_fp32(model, predictor):
    exact, rounded = predictor.embed(TEXTS), Predictor(model, precision="bf16").embed(TEXTS)
    assert rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_a_text_finds_itself_in_an_array_or_a_file(predictor, tmp_path):
    np.save(path := tmp_path / "vectors.npy", vectors := predictor.embed(TEXTS))
    for stored in (vectors, path, str(path)):
        rows, cosines = predictor.search([TEXTS[9], TEXTS[2]], stored, top=3)
        assert rows[:, 0].tolist() == [9, 2] and cosines[:, 0] == pytest.approx([1, 1])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 7), st.lists(st.booleans(), max_size=20), st.integers(1, 25))
def test_search_equals_sorting_every_cosine(count, unreadable, top):
    rng = np.random.default_rng(0)
    queries, vectors = (rng.normal(size=(n, 6)).astype("f4") for n in (count, len(unreadable)))
    vectors[unreadable] = np.nan
    cosines = (
        queries @ vectors.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (queries, vectors)))
    )
    expected = np.argsort(-cosines)[:, : min(top, unreadable.count(False))]
    found = nearest(queries, vectors, top)
    assert found.rows.tolist() == expected.tolist()
    np.testing.assert_allclose(found.cosines, np.take_along_axis(cosines, expected, 1), atol=1e-6)


def test_a_model_of_one_task_needs_no_name(tiny_bert, tmp_path):
    predictor = Predictor(save_untrained(tmp_path, tiny_bert, {"sst": SPECS["sst"]}))
    assert predictor.tasks == ["sst"] and len(predictor.predict(TEXTS)) == len(TEXTS)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: p.predict(["a"]), "name a task; it has sst, quora, sts"),
        (lambda p: p.predict(["a"], "mnli"), "no task mnli"),
        (lambda p: p.predict("a film", "sst"), "got one string"),
        (lambda p: p.predict(["ab", "cd"], "sts"), "example 0 is 'ab'; expected a pair"),
        (lambda p: p.embed(["a", None]), "example 1 is None; expected a string"),
        (lambda p: p.probabilities([("a", "b")], "sts"), "gives a score"),
        (lambda p: p.evaluate(["a"], [7], "sst"), "label 0 is 7; expected a whole number"),
        (lambda p: p.evaluate(["a"], [1, 2], "sst"), "1 examples and 2 labels"),
        (lambda p: p.search(["a"], np.ones((3, 5))), r"shape \[rows, 32\]"),
        (lambda p: p.search(["a"], __file__), "does not read as .npy"),
        (lambda p: p.search(["a"], np.ones((3, 32)), top=0), "top must be"),
    ],
)
def test_a_wrong_call_names_the_cause(predictor, call, cause):
    with pytest.raises(InputError, match=cause):
        call(predictor)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("minbert.json", "{", "minbert.json is damaged"),
        ("minbert.json", json.dumps({"version": 1}), "minbert.json is damaged"),
        ("minbert.json", json.dumps({"version": 99}), "has format 99; upgrade"),
        ("heads.safetensors", "", "does not load"),
        ("model.safetensors", "", "does not load"),
    ],
)
def test_a_damaged_folder_names_the_cause(model, tmp_path, name, content, cause):
    (shutil.copytree(model, tmp_path / "model") / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        Predictor(tmp_path / "model")


def test_the_runs_folder_points_to_its_model(model):
    with pytest.raises(InputError, match=f"try {model}"):
        Predictor(model.parent)


def test_a_data_frame_gives_a_prediction_for_each_row(predictor):
    pandas = needs.package("pandas")
    frame = pandas.DataFrame({"text": ["good", "bad", "a man"], "other": ["a", "a dog", "film"]})
    for task, table, rows in (
        ("sst", frame[["text"]], list(frame.text)),
        ("sts", frame, list(zip(frame.text, frame.other, strict=True))),
    ):
        assert predictor.predict(table, task).tolist() == predictor.predict(rows, task).tolist()
    with pytest.raises(InputError, match="got a dict; give a list"):
        predictor.predict(frame.to_dict(), "sst")
