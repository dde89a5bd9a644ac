"""A pickle of each public class, as the first release that had it wrote one, still works."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import minbert_fast
from minbert_fast import extend, ops
from tests.models import same_prediction

STORED = Path(__file__).parent


def stored(name):
    return pickle.loads((STORED / "pickles" / f"{name}.pickle").read_bytes())


def test_every_public_class_has_one():
    public = {name: getattr(x, name) for x in (minbert_fast, ops, extend) for name in x.__all__}
    for name, kind in public.items():
        if isinstance(kind, type):
            assert type(stored(name)) is type(pickle.loads(pickle.dumps(stored(name)))) is kind


@pytest.mark.parametrize("name", ["BertModel", "accelerate"])
def test_an_encoder_still_skips_padding(name):
    stock = transformers.AutoModel.from_pretrained(STORED / "encoder")
    ids, mask = torch.tensor([[2, 7, 3], [2, 3, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    ours, theirs = (model(ids, mask).last_hidden_state for model in (stored(name), stock))
    torch.testing.assert_close(ours, theirs * mask[..., None])


@pytest.mark.parametrize(("name", "decay"), [("FusedAdamW", 0.01), ("FusedAdam", 0)])
def test_an_optimizer_takes_its_second_step(name, decay):
    ours, expected = stored(name), torch.nn.Parameter(torch.ones(3))
    (param,) = ours.param_groups[0]["params"]
    theirs = torch.optim.AdamW([expected], lr=0.1, weight_decay=decay)
    for gradient in ([1.0, -2, 3], [0.5, 4, -1]):
        param.grad = expected.grad = torch.tensor(gradient)
        theirs.step()
    ours.step()
    torch.testing.assert_close(param, expected)


def test_a_predictor_predicts_and_exports(tmp_path):
    model = stored("Predictor")
    for row in map(json.loads, (STORED / "2/dev-predictions.jsonl").read_text().splitlines()):
        assert model.predict(row["texts"], row["task"]).tolist() == [
            same_prediction(row["prediction"])
        ]
    model.export(tmp_path, "verdict")
    assert transformers.AutoConfig.from_pretrained(tmp_path).id2label[2] == "good"


@pytest.mark.slow
def test_a_predictor_loads_in_a_process_that_has_imported_nothing():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).classes('verdict'))"
    content = (STORED / "pickles/Predictor.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", program], input=content)
    assert printed.decode().strip() == "['bad', 'fair', 'good']"


def test_the_smaller_parts():
    x = torch.randn(2, 4)
    torch.testing.assert_close(stored("FusedLayerNorm")(x), 2 * torch.layer_norm(x, [4]))
    assert stored("Packing").offsets.tolist() == [0, 2, 5]
    assert stored("Neighbours").rows.tolist() == [[1]]
    assert stored("Layers")(x, x).shape == (2, stored("CrossEntropy").outputs)
    assert stored("SquaredError").labels.parse("15") == 2.5
