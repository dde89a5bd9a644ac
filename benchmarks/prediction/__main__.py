"""Times prediction beside its peers, and writes a table for each part.

python -m benchmarks.prediction DATA --output runs/prediction
"""

import argparse
import compileall
import csv
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import minbert_fast
from benchmarks.prediction.scores import scores
from benchmarks.prediction.systems import SYSTEMS
from benchmarks.prediction.worker import Worker
from minbert_fast.report.scores import short_score

Row = dict[str, str]
_ROUNDS, _CALLS_A_ROUND = 5, 60
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"
_ONE = "one text a call"
_ENGINES, _LIBRARIES = list(SYSTEMS)[:6], list(SYSTEMS)[6:]


@dataclass(frozen=True)
class Model:
    name: str
    limit: int  # In tokens.
    runs: int  # Of texts with about one length. More for a faster model.

    @property
    def title(self) -> str:
        return self.name.partition("/")[2]


MINILM = Model("sentence-transformers/all-MiniLM-L6-v2", 256, 12)
MODELS = Model("google-bert/bert-base-uncased", 512, 3), MINILM


def _texts(path: Path) -> list[str]:
    return [line.split("\t")[-2].strip() for line in path.read_text().splitlines()[1:]]


def _works(model: Model, data: Path, folder: Path) -> dict[str, tuple[list[list[str]], int]]:
    """Each one's calls and tokens. Many texts are runs of neighbours by length, which a peer pads
    as little as it would a long file."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.limit)

    def length(text: str) -> int:
        return len(tokenizer.encode(text))

    def runs(texts: list[str], size: int) -> list[list[str]]:
        ordered, count = sorted(texts, key=length), model.runs
        starts = [(2 * each + 1) * len(texts) // (2 * count) - size // 2 for each in range(count)]
        return [[text for start in starts for text in ordered[start : start + size]]]

    sentences = _texts(data / "cs224n/ids-sst-dev.csv")
    works = {
        "SST": runs(sentences, 32),
        "CFIMDB": runs(_texts(data / "long/ids-cfimdb-dev.csv"), 3),
        _ONE: [[text] for text in sentences[:_CALLS_A_ROUND]],
    }
    return {
        name: (x, sum(length(text) for call in x for text in call)) for name, x in works.items()
    }


def _graphs(model: Model, data: Path, output: Path) -> Path:
    if not ((folder := output / model.title) / "int8.xml").exists():
        from benchmarks.prediction.graphs import build

        calibration = _texts(data / "cs224n/ids-sst-train.csv")[:100]
        build(model.name, folder, calibration)
    return folder


def _measure(
    model: Model, systems: list[str], data: Path, output: Path
) -> tuple[list[Row], dict[str, dict[str, np.ndarray]]]:
    """A row for each system, and by work and system the seconds of [rounds, calls]."""
    folder = _graphs(model, data, output)
    works, seconds = _works(model, data, folder), {}
    with ExitStack() as stack:
        workers = {
            x: stack.enter_context(closing(Worker(x, model.name, folder, model.limit)))
            for x in systems
        }
        for work, (calls, _) in works.items():
            # The systems take turns, as a shared machine's speed drifts. The first round warms up.
            rounds = [[x.seconds(calls) for x in workers.values()] for _ in range(1 + _ROUNDS)]
            seconds[work] = dict(zip(systems, np.array(rounds[1:]).swapaxes(0, 1), strict=True))
        sentences = _texts(data / "cs224n/ids-sst-dev.csv")
        # For floating point a few are enough.
        some = {x: sentences if "int8" in x or x == systems[0] else sentences[:50] for x in systems}
        vectors = {name: each.vectors(some[name]) for name, each in workers.items()}
        peaks = {name: each.peak_gib() for name, each in workers.items()}
    rows = []
    for name in systems:
        cosines = (vectors[name] * vectors[systems[0]][: len(some[name])]).sum(1)
        rates = {
            f"{work}, tokens a second": f"{tokens / np.median(seconds[work][name]):,.0f}"
            for work, (_, tokens) in works.items()
            if work != _ONE
        }
        middle, slow = np.percentile(1000 * seconds[_ONE][name], [50, 99])
        rows.append(
            {"Model": model.title, "System": name, **rates}
            | {"One text, ms": f"{middle:.1f}", "99th percentile": f"{slow:.1f}"}
            | {
                "Mean cosine": short_score(cosines.mean(), ".4f"),
                "Lowest": short_score(cosines.min(), ".4f"),
            }
            | {"Peak GiB": f"{peaks[name]:.2f}"}
        )
    return rows, seconds


def _ratio(theirs: np.ndarray, ours: np.ndarray) -> str:
    ratios = theirs.sum(1) / ours.sum(1)
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def _engines(data: Path, output: Path) -> Iterator[tuple[str, list[Row]]]:
    rows, ratios = [], []
    for model in MODELS:
        own, seconds = _measure(model, _ENGINES, data, output)
        rows += own
        for work, by_system in seconds.items():
            fastest = min(_ENGINES[2:], key=lambda peer: np.median(by_system[peer].sum(1)))
            ratios.append(
                {
                    "Model": model.title,
                    "Work": work,
                    "The fastest peer": fastest,
                    "Our int8 against it": _ratio(by_system[fastest], by_system["ours, int8"]),
                    "Our fp32 against ONNX Runtime's": _ratio(
                        by_system["ONNX Runtime, fp32"], by_system["ours, fp32"]
                    ),
                }
            )
    yield from (("prediction", rows), ("prediction-ratios", ratios))


def _encode(data: Path, output: Path) -> Iterator[tuple[str, list[Row]]]:
    _, seconds = _measure(MINILM, _LIBRARIES, data, output)
    yield (
        "prediction-encode",
        [
            {"Times faster than stock": name}
            | {work: _ratio(x["stock"], x[name]) for work, x in seconds.items()}
            for name in _LIBRARIES[1:]
        ],
    )


def _start(data: Path, output: Path) -> Iterator[tuple[str, list[Row]]]:
    (file := output / "one.csv").write_text("text\nA fine film.\n")
    classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    embed = "embed", "feature-extraction", ["--output", str(output / "one.npy")]
    cases = [
        *((x.name, *embed) for x in MODELS),
        (classifier, "predict", "text-classification", []),
    ]

    def timed(arguments: list[str], is_offline: bool) -> list[float]:
        own, started = os.environ | {"HF_HUB_OFFLINE": str(int(is_offline))}, time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=own)
        return [time.perf_counter() - started]

    compileall.compile_dir(Path(minbert_fast.__file__).parent, quiet=1)  # As pip does for both.
    rows = []
    for model, command, job, flags in cases:
        program = f"from transformers import pipeline; pipeline({job!r}, {model!r})('A fine film.')"
        sides = ["-m", "minbert_fast", command, model, str(file), *flags], ["-c", program]
        # The first round downloads. The others do not wait for the Hub.
        rounds = [[timed(side, bool(x)) for side in sides] for x in range(1 + _ROUNDS)]
        ours, stock = np.array(rounds[1:]).swapaxes(0, 1)
        rows.append(
            {
                "Model": model.partition("/")[2],
                "Command": f"`{command}`",
                "Seconds": " / ".join(f"{median(x[:, 0]):.1f}" for x in (ours, stock)),
                "Times faster than `pipeline`": _ratio(stock, ours),
            }
        )
    yield "prediction-start", rows


def main() -> None:
    parts = {"engines": _engines, "encode": _encode, "start": _start, "scores": scores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/prediction"))
    parser.add_argument("--only", action="append", choices=list(parts), help="Repeatable.")
    options = parser.parse_args()
    os.environ.update(dict.fromkeys(_NO_TELEMETRY, "1"))
    options.output.mkdir(parents=True, exist_ok=True)
    for part in options.only or parts:
        for name, rows in parts[part](options.data, options.output):
            with (options.output / f"{name}.csv").open("w") as file:
                table = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                table.writeheader()
                table.writerows(rows)


if __name__ == "__main__":
    main()
