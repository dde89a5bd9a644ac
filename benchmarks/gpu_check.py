"""Checks and times the GPU code, the most valuable parts first. It needs no network.

python benchmarks/gpu_check.py [FOLDER [SECONDS]]

Each part is a process of its own, so one that fails does not stop the others. The next call with
the same folder goes on with the parts that have not passed.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_SECONDS = 540
_SECONDS_TO_STOP = 20  # After an interrupt, for a part to save what it has.
_LAST_LINES = 25  # Of a part's output. The log has all of it.
_NO_TESTS = 5  # pytest's status.


class Part(NamedTuple):
    name: str
    command: Sequence[str | Path]
    needs: str = ""  # A package or a program.


def parts(folder: Path) -> list[Part]:
    ours = sys.executable, "-m", "minbert_fast.bench"

    def timing(name: str, only: str, *peers: str) -> Part:
        return Part(name, [*ours, "quick", only, folder, *peers])

    def tests(name: str) -> Part:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"tests/{name}"]
        return Part(f"the tests of {name}", command, "pytest")

    # pip would need the network, so a checkout with no install builds its libraries in place.
    build = (
        "cmake -S . -B build/in-place --log-level=WARNING && cmake --build build/in-place "
        "--parallel && cmake --install build/in-place --prefix ."
    )
    is_installed = (ROOT / ".venv" / ".installed").exists()
    # Within one of torch's cached blocks, the sanitizer would not see an overrun.
    uncached = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"
    sanitizer = "compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"
    return [
        Part("one case of each kernel", [*ours, "kernels"]),
        Part("the trainer's updates against stock's", [*ours, "steps"]),
        timing("the trainer's speed against stock", "the plain engine", "transformers"),
        timing(
            "attention's speed",
            "attention, both passes",
            "SDPA",
            "torch varlen (it has no dropout)",
        ),
        timing("each kernel's speed", "both passes replayed", "torch eager"),
        timing("AdamW's speed", "AdamW", "torch fused AdamW"),
        *([] if is_installed else [Part("building the libraries", ["sh", "-c", build], "cmake")]),
        *map(tests, ("gpu", "optim", "encoder", "ops", "training", "bench")),
        Part("memory errors", [*uncached, *sanitizer, *ours, "kernels"], sanitizer[0]),
        timing(
            "the trainer's speed against compiled stock",
            "the plain engine",
            "transformers, compiled",
        ),
        timing("every other benchmark", ""),
    ]


def run(parts: Sequence[Part], folder: Path, seconds: float) -> dict[str, Any]:
    """Returns each part's outcome, which is in progress.json from the moment that it is known."""
    deadline, path = time.monotonic() + seconds, folder / "progress.json"
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    progress = {x.name: earlier.get(x.name, {"outcome": "not run", "tries": 0}) for x in parts}
    left = [part for part in parts if progress[part.name]["outcome"] != "passed"]
    folder.mkdir(parents=True, exist_ok=True)
    # A part that has failed or hung waits until the others have had their turn.
    for index, part in enumerate(sorted(left, key=lambda part: progress[part.name]["tries"])):
        if time.monotonic() >= deadline:
            break
        print(f"== {part.name}", flush=True)
        outcome = _outcome(part, folder / "log.txt", deadline)
        had_its_turn = outcome != "out of time" or index == 0
        progress[part.name] = {
            "outcome": outcome,
            "tries": progress[part.name]["tries"] + had_its_turn,
        }
        path.write_text(json.dumps(progress, indent=1))
        _copy_out(folder)
    return progress


def _outcome(part: Part, log: Path, deadline: float) -> str:
    if part.needs and not (shutil.which(part.needs) or find_spec(part.needs)):
        return f"skipped: it needs {part.needs}"
    with log.open("ab+") as output:
        start = output.tell() + output.write(f"\n== {part.name}\n".encode())
        output.flush()
        status = _status(part.command, output, deadline)
        output.seek(start)
        print(*output.read().decode(errors="replace").splitlines()[-_LAST_LINES:], sep="\n")
    if status is None:
        return "out of time"
    if status == _NO_TESTS and part.needs == "pytest":
        return "skipped: its tests need packages that are absent"
    return f"FAILED with status {status}" if status else "passed"


def _status(command: Sequence[str | Path], output: Any, deadline: float) -> int | None:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
    )
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        # Its whole group, as a benchmark has processes of its own.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _copy_out(folder: Path) -> None:
    if out := os.environ.get("OUT"):
        shutil.copytree(folder, Path(out, "gpu-check"), dirs_exist_ok=True)


def main(folder: str = str(ROOT / "runs" / "gpu-check"), seconds: float = _SECONDS) -> int:
    started, place = time.monotonic(), Path(folder).resolve()
    probe = (
        "from minbert_fast.ops.cards import default_device; exit(default_device().type == 'cpu')"
    )
    if subprocess.call([sys.executable, "-c", probe], cwd=ROOT):
        sys.exit("gpu-check: torch sees no GPU that it can use")
    progress = run(parts(place), place, float(seconds) - (time.monotonic() - started))
    print(f"== {place}")
    for name, each in progress.items():
        print(f"{name}: {each['outcome']}")
    if unfinished := [
        x for x in progress.values() if not x["outcome"].startswith(("passed", "skip"))
    ]:
        print("Run it again to go on. Remove that folder to start anew.")
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))  # type: ignore[arg-type]
