"""What each format's first release stored still opens. README.md says how each example was made."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from minbert_fast import Predictor, train
from minbert_fast.data.columns import Reading
from minbert_fast.errors import InputError
from minbert_fast.inference.commands import evaluate
from minbert_fast.model import saving
from minbert_fast.settings.loading import load_config
from minbert_fast.training.job import prepared
from minbert_fast.training.loop import Trainer
from minbert_fast.training.ranks import Ranks
from minbert_fast.training.storage import checkpoints
from tests.models import same_prediction
from tests.updates import assert_same_updates

STORED = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)


def resume(version):
    config = load_config(Path(f"{version}/config.json"))
    with prepared(config, Path(str(version)), True, Ranks.from_environment()) as job:
        return Trainer(job).run()


def test_every_model_format_has_an_example():
    stored = {
        json.loads(path.read_bytes())["version"] for path in STORED.glob("*/model/minbert.json")
    }
    assert stored == {*range(1, saving.FORMAT_VERSION + 1)}


@pytest.mark.parametrize("version", [path.parts[-2] for path in sorted(STORED.glob("*/model"))])
def test_a_model_predicts_as_it_did(version):
    model = Predictor(STORED / str(version) / "model")
    lines = (STORED / str(version) / "dev-predictions.jsonl").read_text().splitlines()
    assert {json.loads(line)["task"] for line in lines} == {*model.tasks}
    for row in map(json.loads, lines):
        example = row["texts"] if len(row["texts"]) == 2 else row["texts"][0]
        (prediction,) = model.predict([example], row["task"]).tolist()
        assert prediction == same_prediction(row["prediction"])


@pytest.mark.parametrize("path", sorted(STORED.glob("kinds/*.csv")), ids=lambda path: path.stem)
def test_a_model_of_the_other_kinds_scores_as_it_did(path):
    expected = json.loads((STORED / "kinds/scores.json").read_bytes())[path.stem]
    found = evaluate(STORED / "kinds/trained", path, path.stem, None, None, "fp32", Reading())
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("version", range(1, checkpoints.FORMAT_VERSION + 1))
def test_a_config_and_a_checkpoint_resume_to_the_stored_model(stored, version):
    assert resume(version)["train"]["resumed_from"] == 2
    ended, expected = (
        load_file(f"{root}/{version}/model/model.safetensors") for root in (".", STORED)
    )
    assert_same_updates(ended, expected, load_file("encoder/model.safetensors"))


def test_a_checkpoint_of_a_later_release_is_left_alone(stored):
    Path("2/checkpoints/step-2/state.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="has format 99; upgrade"):
        resume(2)


def test_loading_a_model_runs_no_code_from_it(stored):
    folder = Path("2/model")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoModel": "own.A", "AutoConfig": "own.A", "AutoTokenizer": ["own.A", "own.A"]}
    for name in ("config.json", "tokenizer_config.json"):
        settings = json.loads((folder / name).read_text())
        settings |= {"auto_map": classes, "attn_implementation": str(folder.resolve())}
        (folder / name).write_text(json.dumps(settings))
    assert len(Predictor(folder).embed(["a"])) == 1
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no file named model\.safetensors"):
        Predictor(folder)


@pytest.mark.parametrize("version", ["2", "3", "4"])
def test_a_run_goes_on_from_a_stored_head(stored, version):
    options = {"label": "verdict", "task": "verdict", "lr": 0, "max_steps": 1, "precision": "fp32"}
    later = train("own.csv", model=f"{version}/model", **options).predictor
    earlier = Predictor(f"{version}/model")
    order = [earlier.classes("verdict").index(name) for name in later.classes()]
    expected = earlier.probabilities(["quiet and solid"], "verdict")[:, order]
    assert later.probabilities(["quiet and solid"]) == pytest.approx(expected, abs=1e-6)
