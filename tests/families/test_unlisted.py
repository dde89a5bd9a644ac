"""Encoders that only their own `forward` computes."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from minbert_fast import FallbackWarning, InputError, Predictor, train
from minbert_fast.cli import app
from minbert_fast.encoder import grouped
from tests import needs
from tests.families.models import run_from
from tests.families.test_training import DEBERTA, POOLINGS, ROWS, TEXTS
from tests.training.jobs import EXACT
from tests.training.plain import assert_trains_as_plain_pytorch
from tests.training.scenarios import MLM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::minbert_fast.errors.FallbackWarning"),
]
MODELS = {
    "deberta-v2": DEBERTA,
    "albert": {},
    "bert": {"hidden_act": "silu"},
    "modernbert": {"hidden_activation": "silu"},
}
OWN_CODE = """
import pathlib
import transformers

pathlib.Path({witness!r}).touch()


class OwnConfig(transformers.BertConfig):
    model_type = {model_type!r}


class OwnModel(transformers.BertModel):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        states = super().forward(*args, **kwargs)[0]
        return transformers.modeling_outputs.BaseModelOutput(-states)
"""


@pytest.fixture(params=MODELS)
def run(request, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setitem(grouped._CALL_COST, "cpu", 4)
    return run_from(request.param, tiny_bert, tmp_path, "", **MODELS[request.param])


def test_training_equals_plain_pytorch_and_one_line_says_how(run, capsys):
    # ALBERT's layers share their weights, so they have no depths of their own.
    is_shared = json.loads((run.model / "config.json").read_text())["model_type"] == "albert"
    settings = (
        {"minbert.layer_lr_decay": 1} if is_shared else {"minbert.activation_checkpointing": True}
    )
    run = run.but(EXACT | POOLINGS | settings).train()
    assert capsys.readouterr().err.count("runs its own forward pass") == 1
    assert_trains_as_plain_pytorch(run)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_prediction_says_so_and_the_export_agrees(run):
    needs.package("sentence_transformers")
    train(ROWS, model=run.model, output=run.output, max_steps=3, settings={"minbert.layers": 1})
    with pytest.warns(FallbackWarning, match="runs its own forward pass, on texts grouped"):
        predictor = Predictor(run.output / "model")
    program, names = predictor.export(run.output / "stock"), {}
    for text, expected in zip(TEXTS[:2], predictor.predict(TEXTS), strict=False):
        exec(program.replace('"A fine film."', repr(text)), names)
        assert names["prediction"] == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"minbert.precision": "int8"}, "cannot run in int8, because the packed path does not"),
        ({"minbert.graph_replay": True}, "cannot replay"),
        ({"minbert.activation_checkpointing": True}, "no activation_checkpointing for"),
        ({"minbert.tasks.sst.pooling": "pooler"}, "has no pooler"),
        (MLM, "need the masked-word head of a BERT"),
    ],
)
def test_what_it_cannot_do_is_refused(tiny_bert, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        run_from("albert", tiny_bert, tmp_path, "").but(settings).prepare()


def test_a_classifiers_head_is_not_lost_in_silence(tiny_bert, tmp_path, capsys):
    run = run_from("albert", tiny_bert, tmp_path, "ForSequenceClassification", num_labels=3)
    train(ROWS, model=run.model, output=run.output, max_steps=1)
    assert "Not kept: the head AlbertForSequenceClassification" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["t5", "llama", "vit", "clip"])
def test_other_models_are_refused_before_their_weights_load(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "start")
    with pytest.raises(InputError, match=f"it is a {model_type}, not a text encoder"):
        train(ROWS, model=tmp_path / "start", output=tmp_path / "run")


@given(st.lists(st.integers(1, 512), min_size=1, max_size=64))
def test_groups_hold_every_row_and_little_padding(lengths):
    groups = grouped.by_length(lengths := np.array(lengths), 16)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all((lengths[x].max() - lengths[x]).max() <= 32 for x in groups)


def with_own_code(tiny_bert, tmp_path, model_type):
    """A model's folder, and a file that its code makes when it runs."""
    folder, witness = shutil.copytree(tiny_bert, tmp_path / "start"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness), model_type=model_type))
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config |= {"model_type": model_type, "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, witness


def test_a_models_own_code_does_not_run_unasked(tiny_bert, tmp_path, capsys):
    folder, witness = with_own_code(tiny_bert, tmp_path / "new", "own-bert")
    with pytest.raises(InputError, match="if you trust that code, give trust_remote_code=True"):
        train(ROWS, model=folder, output=tmp_path / "refused")
    assert not witness.exists()
    folder, witness = with_own_code(tiny_bert, tmp_path / "known", "bert")
    train(ROWS, model=folder, output=tmp_path / "run", max_steps=1).predictor.predict(TEXTS)
    assert "has code of its own, which does not run" in capsys.readouterr().err
    assert not witness.exists()


@pytest.mark.parametrize("model_type", ["own-bert", "bert"])
def test_own_code_runs_when_asked_and_each_use_must_ask(
    tiny_bert, tmp_path, monkeypatch, model_type
):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, witness = with_own_code(tiny_bert, tmp_path, model_type)
    done = train(
        ROWS, model=folder, output=tmp_path / "run", lr=0, max_steps=1, trust_remote_code=True
    )
    assert witness.exists()
    shutil.rmtree(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(tiny_bert)(TEXTS[0], return_tensors="pt")
    with torch.no_grad():
        stock = transformers.BertModel.from_pretrained(tiny_bert)(**inputs)[0].mean(1)
    np.testing.assert_allclose(done.predictor.embed(TEXTS[:1]), -stock, atol=1e-5)

    exec(
        done.predictor.export(tmp_path / "stock").replace('"A fine film."', "text"),
        names := {"text": TEXTS[0]},
    )
    assert names["prediction"] == done.predictor.predict(TEXTS[:1])[0]
    assert type(names["model"][0].auto_model).__name__ == "OwnModel"

    (file := tmp_path / "texts.csv").write_text("text\nA fine film.\n")
    command = ["predict", str(done.folder / "model"), str(file)]
    assert "give --trust-remote-code" in CliRunner().invoke(app, command).stderr
    assert CliRunner().invoke(app, [*command, "--trust-remote-code"]).exit_code == 0
