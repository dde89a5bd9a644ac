"""`train` as a guest: in a fresh process, and in a real notebook kernel."""

import json
import subprocess
import sys
import threading
import time

import pytest

from minbert_fast.report.run_files import read_metrics
from tests import needs
from tests.models import ROOT
from tests.training.jobs import launch

pytestmark = pytest.mark.slow


PATIENCE = 300  # Seconds. It only keeps a fault from hanging the tests.


@pytest.mark.parametrize(
    ("settings", "engine"), [({}, "plain"), ({"zero_optimization.stage": 3}, "deepspeed")]
)
def test_two_runs_leave_the_process_as_it_was(tiny_bert, tmp_path, settings, engine):
    program = [sys.executable, "-m", "tests.api.hygiene", tiny_bert, tmp_path, json.dumps(settings)]
    printed = subprocess.check_output(program, cwd=ROOT, timeout=PATIENCE)
    assert json.loads(printed) == {
        "changed": [],
        "variables": [],
        "repeats": True,
        "engine": engine,
        "imports deepspeed": engine == "deepspeed",
    }


def test_the_command_without_a_config_never_imports_deepspeed(tiny_bert, tmp_path):
    program = (
        "import sys; from minbert_fast.cli import app; app(standalone_mode=False); "
        "assert 'deepspeed' not in sys.modules"
    )
    flags = [f"--model={tiny_bert}", f"--output={tmp_path}", "--max-steps=2"]
    printed = subprocess.check_output([sys.executable, "-c", program, "train", *flags], cwd=ROOT)
    assert json.loads(printed)["train"]["engine"] == "plain"


def test_a_notebook_trains_is_interrupted_and_resumes(tiny_bert, tmp_path):
    nbclient, nbformat = needs.package("nbclient"), needs.package("nbformat")
    sources = [
        f"""
import pandas as pd
from minbert_fast import train

frame = pd.DataFrame({{"body": ["a film", "the dog"] * 40, "verdict": ["good", "bad"] * 40}})
options = dict(text="body", label="verdict", dev=frame, model={str(tiny_bert)!r}, lr=0.003)
options |= dict(output="run", max_steps=300, settings={{"minbert.checkpoint_every": 10}})
""",
        "train(frame, **options)",
        """
run = train(frame, **options, resume=True)
print(run.metrics["train"]["resumed_from"], list(run.predictor.predict(frame[["body"]])[:2]))
""",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = nbclient.NotebookClient(
        notebook,
        timeout=PATIENCE,
        allow_errors=True,
        resources={"metadata": {"path": str(tmp_path)}},
    )

    def interrupt_after_a_save():
        deadline = time.monotonic() + PATIENCE
        while not any(tmp_path.glob("run/checkpoints/step-*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        nbclient.util.run_sync(client.km.interrupt_kernel)()

    threading.Thread(target=interrupt_after_a_save, daemon=True).start()
    client.execute()

    def text(cell, stream):
        return "".join(each["text"] for each in cell.outputs if each.get("name") == stream)

    _, stopped, resumed = notebook.cells
    assert stopped.outputs[-1]["ename"] == "KeyboardInterrupt"
    step, predictions = text(resumed, "stdout").strip().split(maxsplit=1)
    assert f"saved step {step}. To go on, start it again with resume=True" in text(
        stopped, "stderr"
    )
    assert 10 <= int(step) < 300 and predictions == "['good', 'bad']"
    assert "\x1b" not in text(resumed, "stderr")


def test_two_ranks_train_twice_under_the_launcher(tiny_bert, tmp_path):
    (script := tmp_path / "twice.py").write_text(
        f"""
from minbert_fast import train

rows = [{{"text": f"film {{index}}", "label": index % 2}} for index in range(40)]
for name in ("first", "second"):
    train(rows, model={str(tiny_bert)!r}, output={str(tmp_path)!r} + "/" + name)
"""
    )
    done = launch(2, script)
    assert done.returncode == 0, done.stderr
    first, second = (read_metrics(tmp_path / name) for name in ("first", "second"))
    assert (second["train"]["ranks"], second["train"]["zero_stage"]) == (2, 1)
    assert first["dev"] == second["dev"]
