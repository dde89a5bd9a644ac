"""Real tokens a second of `deepspeed train.py`, beside stock transformers on the same batches.

    python benchmarks/train_speed.py --data DIR

Each contender is a fresh process, and they take turns, so a drift in the machine's speed falls on
all of them. Run nothing else meanwhile.
"""

import json
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

from minbert_fast.tasks.builtin import TASKS
from minbert_fast.training.settings import Settings

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs" / "ds.json"
OURS = "minbert_fast"


def commands(data: str, model: str, steps: int, output: str) -> dict[str, list[Any]]:
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", 1]
    ours = [*launcher, ROOT / "train.py", "--config", CONFIG, "--data", data, "--model", model]
    ours += ["--max-steps", steps, "--output", output]
    # Evaluation is not timed, so a few examples will do. Its memory still counts in the peak.
    ours += [f"--set=minbert.tasks.{task}.max_dev_examples=64" for task in TASKS]
    stock = [sys.executable, ROOT / "benchmarks" / "stock_trainer.py", CONFIG, data, model, steps]
    return {
        OURS: ours,
        "transformers": stock,
        "transformers, our allocator settings": [*stock, "--tuned-allocator"],
    }


def measure(command: list[Any]) -> dict[str, Any]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    # The launcher logs to stdout too.
    return json.loads(next(x for x in done.stdout.splitlines() if x.startswith("{")))["train"]


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    rates = {name: [run["tokens_per_second"] for run in runs] for name, runs in results.items()}
    lines = ["| Contender | Tokens a second (range) | Ours is faster by | Peak host GiB |"]
    lines.append("|---|---|---|---|")
    for name, own in rates.items():
        ratio = median(rates[OURS]) / median(own)
        peak = max(run["peak_host_memory_gib"] for run in results[name])
        spread = f"{median(own):.0f} ({min(own):.0f} to {max(own):.0f})"
        lines.append(f"| {name} | {spread} | {ratio:.2f} | {peak:.2f} |")
    return "\n".join(lines)


def main(
    data: Annotated[str, typer.Option(help="The tasks' files, as for train.py.")],
    model: str = Settings().model,
    steps: int = 20,
    rounds: int = 3,
) -> None:
    results: dict[str, list[dict[str, Any]]] = {}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as output:
            for name, command in commands(data, model, steps, output).items():
                results.setdefault(name, []).append(run := measure(command))
                print(f"{name}: {run['tokens_per_second']:.0f} tokens/s", file=sys.stderr)
    work = {(run["tokens"], run["precision"]) for runs in results.values() for run in runs}
    if len(work) > 1:
        sys.exit(f"the contenders did different work: {work}")
    ((tokens, precision),) = work
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    versions = ", ".join(f"{x} {version(x)}" for x in ("torch", "transformers", "deepspeed"))
    print(f"{steps} steps, {tokens} real tokens, {precision}, median of {rounds} rounds")
    print(f"{device}, {torch.get_num_threads()} threads; {versions}\n\n{table(results)}")


if __name__ == "__main__":
    typer.run(main)
