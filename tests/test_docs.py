"""The manual's examples run."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from minbert_fast import Predictor
from minbert_fast.errors import InputError
from tests import needs
from tests.inference.saved import save_untrained
from tests.models import BERT_BASE, ROOT, SAMPLE
from tests.training.jobs import Run, launch


def examples(page, pattern):
    return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_example(tiny_bert):
    (program,), names = examples("python.md", r"```python\n(.*?)```"), {}
    exec(program.replace(BERT_BASE, str(tiny_bert)), names)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {1}


@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
@pytest.mark.parametrize("program", examples("switching.md", r"```python\n(.*?)```"))
def test_a_switching_example(program, tiny_bert, tmp_path, monkeypatch):
    needs.package("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.sub(r'"[\w-]+/(bert-base|all-MiniLM)[\w-]+"', repr(str(tiny_bert)), program), names)
    assert "model" in names


def test_the_prediction_example(run_folder, monkeypatch):
    monkeypatch.chdir(run_folder)
    (program,), names = examples("predicting.md", r"```python\n(.*?)```"), {}
    exec(program, names)
    assert names["rows"].shape == (1, 2)


def test_the_config_of_own_tasks(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    rows = [f"film {i},{('bad', 'fair', 'good')[i % 3]},a dog,{i % 7 * 10}" for i in range(30)]
    for name in ("reviews.csv", "matches.csv", "matches-dev.csv"):
        (tmp_path / name).write_text("\n".join(["body,verdict,title,percent", *rows]))
    (config,) = examples("tasks.md", r"```json\n(.*?)```")
    (path := tmp_path / "example.json").write_text(config)
    run = Run(tiny_bert, tmp_path / "run", config=path).train()
    assert list(run.metrics["dev"]) == ["reviews", "matches", "overall"]


def test_a_script_with_its_own_head_and_loss(tiny_bert, tmp_path):
    (program,) = examples("tasks.md", r"```python\n(.*?)```")
    (script := tmp_path / "mine.py").write_text(program)
    own = {"minbert.tasks.sts.head": "distance", "minbert.tasks.sst.loss": "focal"}
    run = Run(tiny_bert, tmp_path / "run", own)
    assert (done := launch(1, script, "train", *run.flags)).returncode == 0, done.stderr
    with pytest.raises(InputError, match="uses the loss focal, which is not built in"):
        Predictor(run.output / "model")
    arguments = ["predict", run.output / "model", SAMPLE / "sts-dev.csv", "--task=sts"]
    printed = subprocess.check_output([sys.executable, script, *arguments])
    assert printed.count(b"\n") == 1 + run.metrics["dev"]["sts"]["examples"]


@pytest.fixture
def run_folder(tiny_bert, tmp_path):
    save_untrained(tmp_path / "RUN" / "model", tiny_bert)
    return tmp_path


@pytest.mark.parametrize(
    "config",
    [
        *map(json.loads, examples("settings.md", r"```json\n(.*?)```")),
        *(json.loads(f'{{"minbert": {{{x}}}}}') for x in examples("reports.md", r'\| `(".*?)` \|')),
    ],
)
def test_a_config_example(config, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    shutil.copy(ROOT / "configs" / "ds.json", tmp_path)
    (path := tmp_path / "example.json").write_text(json.dumps(config))
    losses = Run(tiny_bert, tmp_path / "run", config=path).train().logged("loss")
    assert len(losses) == 6 and None not in losses
