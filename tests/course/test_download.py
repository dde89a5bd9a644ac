"""`download`, against a local stand-in for the Hub."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from minbert_fast.course.tasks import course_file
from tests.data.files import read_as, write_parquet

TEXTS = ['"so good', "a\ttab and a\nline", "NA"]
GLUE = "/datasets/nyu-mll/glue/resolve/main"


@pytest.fixture
def files(tmp_path):
    rows = [{"text": text, "label": 4, "label_text": "very positive"} for text in TEXTS]
    lines = "\n".join(map(json.dumps, rows)).encode()
    files = {f"/datasets/SetFit/sst5/resolve/main/{each}.jsonl": lines for each in ("train", "dev")}
    for name, stem, label in (("qqp", "question", 1), ("stsb", "sentence", 3.8)):
        rows = [(text, "b", label, 0) for text in TEXTS]
        write_parquet(path := tmp_path / name, [f"{stem}1", f"{stem}2", "label", "idx"], rows)
        for split in ("train", "validation"):
            files[f"{GLUE}/{name}/{split}-00000-of-00001.parquet"] = path.read_bytes()
    return files


@pytest.fixture
def download(files, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = files.get(self.path, b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        own |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | own
        command = [sys.executable, "-m", "minbert_fast", "download", tmp_path / "data"]
        yield lambda: subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()


def test_it_writes_a_folder_that_training_reads_and_overwrites_none(download, tmp_path):
    done = download()
    assert done.returncode == 0 and "differ from the reports'" in done.stderr
    assert list(json.loads(done.stdout).values()) == [3] * 6
    for task, label in (("sst", 4), ("quora", 1), ("sts", 3.8)):
        for split in ("train", "dev"):
            examples = read_as(tmp_path / "data" / course_file(task, split), task)
            assert (examples.texts[0], examples.labels.tolist()) == (TEXTS, [label] * 3)
    assert "exists; choose another folder" in download().stderr


def test_a_failure_leaves_no_file(download, files, tmp_path):
    del files[f"{GLUE}/stsb/validation-00000-of-00001.parquet"]
    done = download()
    assert done.returncode == 1 and "error: cannot download nyu-mll/glue/stsb/val" in done.stderr
    assert not list((tmp_path / "data").iterdir())
