"""The manual's examples run."""

import json
import re
import shutil

import pytest

from tests.inference.saved import save_untrained
from tests.models import BERT_BASE, ROOT
from tests.training.jobs import Run


def examples(page, pattern):
    return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_example(tiny_bert):
    (program,), names = examples("python.md", r"```python\n(.*?)```"), {}
    exec(program.replace(BERT_BASE, str(tiny_bert)), names)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {1}


@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
@pytest.mark.parametrize("program", examples("switching.md", r"```python\n(.*?)```"))
def test_a_switching_example(program, tiny_bert, tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.sub(r'"[\w-]+/(bert-base|all-MiniLM)[\w-]+"', repr(str(tiny_bert)), program), names)
    assert "model" in names


def test_the_prediction_example(run_folder, monkeypatch):
    monkeypatch.chdir(run_folder)
    (program,), names = examples("predicting.md", r"```python\n(.*?)```"), {}
    exec(program, names)
    assert names["rows"].shape == (1, 2)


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
