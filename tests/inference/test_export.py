"""The stock libraries give our predictions from an exported folder."""

import json
import subprocess
import sys

import numpy as np
import pytest
import sentence_transformers as sbert
import transformers

from minbert_fast import Predictor
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.errors import InputError
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.kinds.stock_forms import EXAMPLE
from tests.inference.saved import dev_examples, save_untrained

pytestmark = pytest.mark.filterwarnings("ignore::minbert_fast.errors.TruncationWarning")
CLOSE = {"atol": 1e-5, "rtol": 1e-3}
LOSSES = {"sst": "cross-entropy", "quora": "binary-cross-entropy", "sts": "squared-error"}


@pytest.fixture(params=["tiny_bert", "tiny_roberta"])
def export(request, tmp_path):
    """Also checks the program that the export prints."""

    def export(task, head, pooling, hidden=(), loss=None):
        specs = {task: PooledHead(BUILT_IN[task], head, pooling, loss or LOSSES[task], hidden)}
        source, folder = request.getfixturevalue(request.param), tmp_path / "stock"
        predictor, names = Predictor(save_untrained(tmp_path / "model", source, specs)), {}
        exec(predictor.export(folder), names)
        (expected,) = predictor.predict([eval(EXAMPLE[task != "sst"])])
        assert names["prediction"] == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors", ".md"}
        assert not any("minbert" in path.read_text() for path in folder.rglob("*.json"))
        examples, _ = dev_examples(task)
        long = "a man " * 200
        return predictor, str(folder), [*examples, long if task == "sst" else (long, "a dog")]

    return export


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


@pytest.mark.parametrize("pooling", ["cls", "pooler"])
@pytest.mark.parametrize("task", LOSSES)
def test_a_pipeline(export, task, pooling):
    predictor, folder, examples = export(
        task, "linear" if task == "sst" else "cross-encoder", pooling
    )
    classify = transformers.pipeline("text-classification", folder, truncation=True)
    assert classify.model.config.architectures == [type(classify.model).__name__]
    inputs = examples if task == "sst" else [{"text": a, "text_pair": b} for a, b in examples]
    labels, scores = zip(*(each.values() for each in classify(inputs)), strict=True)
    if task == "sts":
        return np.testing.assert_allclose(scores, predictor.predict(examples), **CLOSE)
    assert list(map(int, labels)) == predictor.predict(examples).tolist()
    np.testing.assert_allclose(scores, predictor.probabilities(examples).max(1), **CLOSE)


@pytest.mark.parametrize(("pooling", "hidden"), [("cls", ()), ("mean", ()), ("pooler", (7, 9))])
@pytest.mark.parametrize("task", ["quora", "sts"])
def test_a_cross_encoder(export, task, pooling, hidden):
    predictor, folder, pairs = export(task, "cross-encoder", pooling, hidden)
    outputs = sbert.CrossEncoder(folder).predict(pairs)
    if task == "sts":
        return np.testing.assert_allclose(outputs, predictor.predict(pairs), **CLOSE)
    np.testing.assert_allclose(softmax(outputs), predictor.probabilities(pairs), **CLOSE)


@pytest.mark.parametrize(("pooling", "hidden"), [("max", ()), ("cls", (7,))])
def test_one_text_through_a_sentence_transformer(export, pooling, hidden):
    predictor, folder, texts = export("sst", "linear", pooling, hidden)
    logits = sbert.SentenceTransformer(folder).encode(texts)
    np.testing.assert_allclose(softmax(logits), predictor.probabilities(texts), **CLOSE)


def test_classes_that_were_learnt_as_a_score(export):
    _, folder, _ = export("sst", "linear", "cls", loss="squared-error")
    assert transformers.AutoConfig.from_pretrained(folder).problem_type == "regression"


@pytest.mark.parametrize(
    ("task", "head", "pooling"),
    [
        ("sts", "cosine", "mean"),
        ("sts", "relu-cosine", "max"),
        ("sts", "dot-product", "pooler"),
        ("quora", "cosine", "cls"),
    ],
)
def test_a_bi_encoder(export, task, head, pooling):
    predictor, folder, pairs = export(task, head, pooling)
    texts = [first for first, _ in pairs]
    vectors = sbert.SentenceTransformer(folder).encode(texts)
    np.testing.assert_allclose(vectors, predictor.embed(texts), **CLOSE)


@pytest.mark.parametrize("head", ["sbert", "concatenation", "difference-product"])
def test_a_head_with_no_stock_form_says_so(tiny_bert, tmp_path, head):
    model = save_untrained(
        tmp_path / "m", tiny_bert, {"sts": PooledHead(BUILT_IN["sts"], head, "mean", LOSSES["sts"])}
    )
    with pytest.raises(InputError, match=f"the {head} head of sts has no stock form"):
        Predictor(model).export(tmp_path / "stock")
    assert not (tmp_path / "stock").exists()


def test_an_export_overwrites_nothing(model, predictor):
    with pytest.raises(InputError, match="not an empty folder"):
        predictor.export(model, "sst")


@pytest.mark.slow
def test_exports_run_where_this_package_does_not_import(predictor, tmp_path):
    program = ["import sys; sys.modules['minbert_fast'] = None; found = []"]
    for task in LOSSES:
        program += [predictor.export(tmp_path / task, task), "found.append(prediction)"]
    printed = subprocess.check_output([sys.executable, "-c", "\n".join([*program, "print(found)"])])
    expected = [predictor.predict([eval(EXAMPLE[task != "sst"])], task)[0] for task in LOSSES]
    assert json.loads(printed) == pytest.approx(expected, rel=1e-4)
