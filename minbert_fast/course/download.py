"""`download`: the built-in tasks' public data, as a folder that --data takes."""

import csv
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import hf_hub_download

from minbert_fast.course.tasks import BUILT_IN, course_file
from minbert_fast.data.columns import find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.errors import InputError, first_line
from minbert_fast.storing import staged

_GLUE_FILES = ("train-00000-of-00001.parquet", "validation-00000-of-00001.parquet")
# Each task's data set on the Hub, and its train and dev files there.
SOURCES = {
    "sst": ("SetFit/sst5", "train.jsonl", "dev.jsonl"),
    "quora": ("nyu-mll/glue", *(f"qqp/{name}" for name in _GLUE_FILES)),
    "sts": ("nyu-mll/glue", *(f"stsb/{name}" for name in _GLUE_FILES)),
}
NOTICE = (
    "These are SST-5 (Socher et al., 2013), Quora Question Pairs (Quora, 2017) and the STS "
    "Benchmark (Cer et al., 2017); each set's own terms apply. The last two have GLUE's splits, "
    "which differ from the reports', so scores do not compare with theirs. The course's STS "
    "files overlap these: never mix the two."
)


def download(folder: Path) -> tuple[dict[str, int], list[str]]:
    """Returns each file's number of examples, and notes. Files appear once all are complete."""
    sources = {
        course_file(task, split): (task, repository, file)
        for task, (repository, *files) in SOURCES.items()
        for split, file in zip(("train", "dev"), files, strict=True)
    }
    for name in sources:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists; choose another folder")
    counts, notes = {}, []
    with ExitStack() as files:
        for name, (task, repository, file) in sources.items():
            partial = files.enter_context(staged(folder / name))
            rows = CompleteRows(find_columns(_fetch(repository, file), BUILT_IN[task].wanted))
            counts[name] = _write(partial, task, rows)
            notes += rows.notes
    return counts, [*notes, NOTICE]


def _fetch(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # The Hub's client also raises its HTTP library's errors.
        raise InputError(f"cannot download {repository}/{file}: {first_line(error)}") from None


def _write(path: Path, name: str, rows: CompleteRows) -> int:
    task, count = BUILT_IN[name], 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["id", *task.text_columns, task.kind.column])
        for line, texts, label in rows:
            if rows.is_unlabelled(label, task.kind):
                rows.skip_unlabelled(line, label)
                continue
            rows.target(task.kind, line, label)
            writer.writerow([count, *texts, label])
            count += 1
    return count
