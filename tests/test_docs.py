"""The manual's examples run."""

import json
import re
import shutil

import pytest

from tests.models import BERT_BASE, ROOT
from tests.training.jobs import Run


def examples(page, pattern):
    return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_example(tiny_bert):
    (program,), names = examples("python.md", r"```python\n(.*?)```"), {}
    exec(program.replace(BERT_BASE, str(tiny_bert)), names)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {1}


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
