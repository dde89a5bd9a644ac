"""ONNX Runtime gives our results from an exported graph. tests/kinds holds each kind to that."""

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from minbert_fast import InputError, Predictor
from minbert_fast.cli import app
from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.families import FAMILIES
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.model.pooling import POOLINGS
from minbert_fast.model.sentence import MODES, Layout, SentenceModules
from tests import needs
from tests.families.models import run_from
from tests.inference.saved import dev_examples, save_untrained

pytestmark = pytest.mark.filterwarnings(
    "ignore::minbert_fast.errors.TruncationWarning", "ignore::minbert_fast.errors.FallbackWarning"
)
CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def outputs(folder, **sides):
    """By the start of its inputs' names, each side's columns of texts."""
    session = needs.package("onnxruntime").InferenceSession(folder / "model.onnx")
    tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(folder), {}
    for prefix, columns in sides.items():
        own = tokenizer(*map(list, columns), padding=True, truncation=True, return_tensors="np")
        inputs |= {prefix.removeprefix("first") + key: x for key, x in own.items()}
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "albert"])
def test_every_family(tiny_bert, tmp_path, family):
    spec = PooledHead(BUILT_IN["quora"], "cross-encoder", "mean", "cross-entropy", threshold=0.4)
    start = run_from(family, tiny_bert, tmp_path, "").model
    model, folder = save_untrained(tmp_path / "model", start, {"quora": spec}), tmp_path / "onnx"
    flags = ["export", str(model), "--output", str(folder), "--format", "onnx"]
    result = CliRunner().invoke(app, flags, catch_exceptions=False)
    assert result.stdout.startswith("import onnxruntime"), result.stderr
    assert {x.suffix for x in folder.iterdir()} == {".onnx", ".json", ".md"}
    pairs, predictor = dev_examples("quora")[0], Predictor(model)
    found = outputs(folder, first=zip(*pairs, strict=True))
    np.testing.assert_allclose(found["probabilities"], predictor.probabilities(pairs), **CLOSE)
    assert found["predictions"].tolist() == predictor.predict(pairs).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("head", "pooling"), [("sbert", "pooler"), ("relu-cosine", "max")])
def test_a_head_on_two_vectors(tiny_bert, tmp_path, head, pooling):
    spec = PooledHead(BUILT_IN["sts"], head, pooling, "squared-error")
    predictor, names = Predictor(save_untrained(tmp_path / "model", tiny_bert, {"sts": spec})), {}
    exec(predictor.export(tmp_path / "onnx", format="onnx"), names)
    (expected,) = predictor.predict([("How do I swim?", "How can I learn to swim?")])
    np.testing.assert_allclose(names["prediction"], expected, **CLOSE)
    first, second = zip(*(pairs := dev_examples("sts")[0]), strict=True)
    found = outputs(tmp_path / "onnx", first=[first], second_=[second])
    np.testing.assert_allclose(found["predictions"], predictor.predict(pairs), **CLOSE)


@pytest.mark.parametrize("prompt", ["", "short", "long"])
@pytest.mark.parametrize("name", [*MODES, "plain cls", "plain mean", "plain max"])
def test_a_padded_pooling_equals_the_packed_one(name, prompt):
    layout = Layout((name,), 9, pools_prompt=False, prompt_tokens={"short": 2, "long": 7})
    pooling = SentenceModules(layout, [], 4).pooling(prompt)
    pooling = POOLINGS[name.split()[1]] if " " in name else pooling
    states, lengths = torch.randn(3, 6, 4), torch.tensor([6, 1, 4])
    is_real = torch.arange(6) < lengths[:, None]
    packed = pooling(None, states[is_real], torch.tensor([0, 6, 7, 11]))
    torch.testing.assert_close(pooling.padded(None, states, is_real), packed)


@pytest.mark.slow
def test_a_graph_that_differs_from_its_model_is_not_written(predictor, tmp_path, monkeypatch):
    def scaled(self, model, inputs):
        return {"scores": inputs[0].states[:, 0, 0] + torch.compiler.is_compiling()}

    monkeypatch.setattr(PooledHead, "padded_outputs", scaled)
    with pytest.raises(InputError, match="scores under ONNX Runtime differ from the model's"):
        predictor.export(tmp_path / "onnx", "sst", "onnx")
    assert not any(tmp_path.iterdir())


def test_a_missing_package_and_an_unknown_format_are_named(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr("minbert_fast.inference.onnx_file.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"ONNX needs onnx; install minbert-fast\[onnx\]"):
        predictor.export(tmp_path, "sst", "onnx")
    with pytest.raises(InputError, match="format is 'gguf'; expected stock or onnx"):
        predictor.export(tmp_path, "sst", "gguf")
