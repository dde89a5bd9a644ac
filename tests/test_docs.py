"""The manual's examples run."""

import inspect
import json
import re
import shutil
import subprocess
import sys

import pytest

import minbert_fast
from minbert_fast import Predictor
from minbert_fast.errors import InputError
from tests import needs
from tests.inference.saved import save_untrained
from tests.models import BERT_BASE, ROOT, SAMPLE
from tests.training.jobs import Run, launch


def examples(page, pattern):
    return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_examples(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    save_untrained(tmp_path / "run" / "model", tiny_bert)
    names = {}
    for program in examples("python.md", r"```python\n(.*?)```"):
        program = program.replace("epochs=3", f"epochs=3, model={BERT_BASE!r}")
        exec(program.replace(BERT_BASE, str(tiny_bert)), names)
    assert names["frame"]["guess"].dtype == bool and names["rows"].shape == (1, 2)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {1}


def test_the_reference_has_each_public_name_and_the_real_signatures():
    page = " ".join((ROOT / "docs/python.md").read_text().split())
    assert [name for name in minbert_fast.__all__ if f"`{name}`" not in page] == []
    methods = [x for name, x in vars(Predictor).items() if callable(x) and name[0] != "_"]
    for function in (minbert_fast.train, minbert_fast.accelerate, Predictor, *methods):
        signature = inspect.signature(function)
        bare = [
            x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
        ]
        assert function.__name__ + str(inspect.Signature(bare)).replace("'", '"') in page


def test_the_common_errors_are_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "minbert_fast").rglob("*.py"))
    source = source.replace("{role}", "label")
    quoted = examples("errors.md", r"\n\| (?:The message has )?`([^`]*)`")
    assert len(quoted) > 20 and [each for each in quoted if each not in source] == []


def test_every_link_leads_somewhere():
    for page in [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/*.md"),
        ROOT / "benchmarks/results/README.md",
    ]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page, path, anchor)


@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
@pytest.mark.parametrize("program", examples("switching.md", r"```python\n(.*?)```"))
@pytest.mark.slow
def test_a_switching_example(program, tiny_bert, tmp_path, monkeypatch):
    needs.package("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.sub(r'"[\w-]+/(bert-base|all-MiniLM)[\w-]+"', repr(str(tiny_bert)), program), names)
    assert "model" in names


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


@pytest.mark.slow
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
