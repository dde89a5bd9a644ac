"""Time and memory as files grow, and a rank's memory at each ZeRO stage. Prints CSV.

python benchmarks/scale.py load|documents|predict|corpus|ranks
"""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_ROWS = (100_000, 1_000_000)
_CONFIGS = Path(__file__).parents[1] / "configs"
_COMMAND = (sys.executable, "-m", "minbert_fast")
# What `train` does before its first step, apart from loading the model.
_LOAD = """
import sys, time
from minbert_fast.model.stock_loading import load_config, load_tokenizer
from minbert_fast.training.corpus import Corpus
from minbert_fast.training.tokeniser import RunTokeniser
from minbert_fast.settings.schema import Settings

settings = Settings(tasks={"pairs": {"train": sys.argv[1]}})
tokeniser = RunTokeniser(load_tokenizer(settings.model, load_config(settings.model)), 512, [])
started = time.perf_counter()
corpus = Corpus.read(settings)
corpus.fingerprints()
read = time.perf_counter()
spec = settings.tasks["pairs"].head_spec(corpus.tasks["pairs"], width=1)
tokens = [tokeniser.for_head(spec, x["pairs"]).inputs for x in (corpus.train, corpus.dev)]
print(f"{read - started:.1f} {time.perf_counter() - read:.1f}", end="")
"""
# The least that any program could spend: `csv.reader` and the Rust tokenizer, keeping nothing.
_LIBRARIES_ALONE = """
import collections, csv, sys, time, transformers
name = "google-bert/bert-base-uncased"
encode = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.encode_batch_fast
started = time.perf_counter()
collections.deque(csv.reader(open(sys.argv[1], newline="")), maxlen=0)
reading = time.perf_counter() - started
pairs = [(row[1], row[2]) for row in csv.reader(open(sys.argv[1], newline=""))]
started = time.perf_counter()
for start in range(0, len(pairs), 4096):
    encode(pairs[start : start + 4096])
print(f"{reading:.1f} {time.perf_counter() - started:.1f}", end="")
"""
_IMPORTS = """
import deepspeed, torch.utils.tensorboard, transformers
import minbert_fast.cli, minbert_fast.report.page, minbert_fast.training.pretrained
transformers.BertModel, transformers.AutoTokenizer
"""
_TINY_MODEL = """
import sys, transformers
name = "google-bert/bert-base-uncased"
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
config = transformers.BertConfig(num_hidden_layers=1, **sizes)
transformers.BertModel(config).save_pretrained(sys.argv[1])
transformers.AutoTokenizer.from_pretrained(name).save_pretrained(sys.argv[1])
"""


def write_pairs(path: Path, count: int) -> Path:
    """Different pairs of about Quora's length, from the bundled sample's words."""
    sample = Path(__file__).parents[1] / "minbert_fast/course/sample/quora-train.csv"
    words, rng = np.array(sample.read_text().split()), np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "question1", "question2", "is_duplicate"])
        for index in range(count):
            texts = (" ".join(row) for row in words[rng.integers(len(words), size=(2, 11))])
            writer.writerow([index, *texts, index % 2])
    return path


def write_documents(path: Path, count: int, length: int) -> Path:
    sample = Path(__file__).parents[1] / "minbert_fast/course/sample/ids-sst-train.csv"
    words = np.array([word for word in sample.read_text().split() if word.isalpha()])
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows([" ".join(rng.choice(words, length)), n % 2] for n in range(count))
    return path


def run(command: Sequence[str | Path], output: Path) -> str:
    """Returns its peak memory in GiB. A child starts at this process's size, so keep that small."""
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return f"{usage.ru_maxrss / 2**20:.2f}"


def show(*cells: object) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(cells)
    sys.stdout.flush()


def load(folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    show(
        *("Pairs", "File, MB", "Reading, s", "`csv.reader` alone", "Tokenising, s"),
        *("The tokenizer alone", "From the cache, s", "Peak GiB"),
    )
    for count in _ROWS:
        path, printed = write_pairs(folder / "pairs.csv", count), folder / "printed"
        peak = run([sys.executable, "-c", _LOAD, path], printed)
        reading, tokenising = printed.read_text().split()
        run([sys.executable, "-c", _LOAD, path], printed)
        _, cached = printed.read_text().split()
        run([sys.executable, "-c", _LIBRARIES_ALONE, path], printed)
        bare_reading, bare_tokenising = printed.read_text().split()
        size = f"{path.stat().st_size / 1e6:.0f}"
        show(f"{count:,}", size, reading, bare_reading, tokenising, bare_tokenising, cached, peak)


def documents(folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    show("Words a document", "File, MB", "Reading, s", "Tokenising, s", "Peak GiB")
    for length in (20, 4000):
        path, printed = write_documents(folder / "texts.csv", 4600, length), folder / "printed"
        peak, size = run([sys.executable, "-c", _LOAD, path], printed), path.stat().st_size / 1e6
        show(f"{length:,}", f"{size:.1f}", *printed.read_text().split(), peak)


def predict(folder: Path) -> None:
    printed, model = folder / "printed", folder / "run" / "model"
    run([sys.executable, "-c", _TINY_MODEL, folder / "tiny"], printed)
    run([*_COMMAND, "train", f"--model={folder / 'tiny'}", f"--output={model.parent}"], printed)
    vectors = ["--text=question1", f"--output={folder / 'vectors.npy'}"]
    show("Rows", "evaluate", "predict", "embed")
    for count in _ROWS:
        path = write_pairs(folder / "pairs.csv", count)
        peaks = [
            run([*_COMMAND, name, model, path, "--task=quora", *flags], printed)
            for name, flags in (("evaluate", []), ("predict", []), ("embed", vectors))
        ]
        show(f"{count:,}", *peaks)


def corpus(folder: Path) -> None:
    printed, model = folder / "printed", folder / "tiny"
    run([sys.executable, "-c", _TINY_MODEL, model], printed)
    (queries := folder / "queries.txt").write_text("A fine film.\nIt drags.\n")
    show("Documents", "Peak GiB")
    for count in _ROWS:
        path = write_documents(folder / "corpus.csv", count, 10)
        show(f"{count:,}", run([*_COMMAND, "predict", model, queries, f"--corpus={path}"], printed))


def ranks(folder: Path) -> None:
    imports = float(run([sys.executable, "-c", _IMPORTS], folder / "printed"))
    show("Config", "One rank", "Four ranks", "Share of stage 0 on four")
    stage_0 = 0.0
    for name in ("zero0", "ds", "zero2", "zero3", "offload"):
        one, four = (_largest_rank(folder, name, count) - imports for count in (1, 4))
        stage_0 = stage_0 or four
        show(f"`{name}.json`", f"{one:.2f}", f"{four:.2f}", f"{four / stage_0:.0%}")


def _largest_rank(folder: Path, config: str, count: int) -> float:
    """The launcher's peak is that of its largest descendant."""
    launcher = Path(sys.executable).with_name("deepspeed"), f"--num_accelerators={count}"
    # With a dev point at step 2, the run holds and saves its best weights.
    flags = f"--config={_CONFIGS / config}.json", "--max-steps=4", "--set=minbert.eval_every=2"
    with tempfile.TemporaryDirectory(dir=folder) as output:
        script = _CONFIGS.with_name("train.py")
        return float(run([*launcher, script, *flags, f"--output={output}"], folder / "printed"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (load, documents, predict, corpus, ranks)}
    if sys.argv[1:] not in [[name] for name in parts]:
        sys.exit(__doc__)
    # The Hub's files stay where they are when `load` moves the cache.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch))
