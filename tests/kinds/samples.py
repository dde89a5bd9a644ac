"""For each kind, a file that a tiny model can learn, and how to check what it makes of one."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

WORDS = ("a", "the", "film", "man", "dog", "is")


def some_words(rng):
    return rng.choice(WORDS, rng.integers(1, 5)).tolist()


def one_text(label):
    def rows(rng):
        return [(" ".join(words := some_words(rng)), str(label(words)))]

    return rows


def tags(words):
    return " ".join({"dog": "B-animal", "film": "B-work"}.get(word, "O") for word in words)


def question(rng):
    words = rng.permutation([*rng.choice(["a", "the", "is"], 4), answer := rng.choice(WORDS[2:5])])
    return [("what is", " ".join(words), answer)]


def passages(rng):
    query = " ".join(rng.choice(WORDS, 5))
    return [(query, f"the {word}", str(int(word == "dog"))) for word in rng.permutation(WORDS[2:])]


def pair(rng):
    place = rng.integers(3)
    return [
        (" ".join([*rng.choice(WORDS[:2], 5), WORDS[2 + place]]), ("good", "bad", "old")[place])
    ]


@dataclass(frozen=True)
class Sample:
    rows: Callable  # From random numbers to an example's rows.
    header: tuple = ("text", "label")
    texts: int = 1
    # What the export's program predicts, from a `Predictor`.
    exported: Callable = lambda model: model.predict(["A fine film."]).tolist()[0]

    def write(self, path, examples, rng):
        rows = [row for _ in range(examples) for row in self.rows(rng)]
        with path.open("w") as file:
            csv.writer(file, lineterminator="\n").writerows([self.header, *rows])
        return rows


def cosines(model):
    (found,) = model.predict(["How do I swim?"], corpus=["Kick, and breathe.", "A fine film."])
    return [hit["score"] for hit in sorted(found, key=lambda hit: hit["document"])]


# A new kind needs a line here.
SAMPLES = {
    "classes": Sample(one_text(lambda words: words[0])),
    "ordered": Sample(one_text(lambda words: WORDS.index(words[0]) // 2)),
    "score": Sample(one_text(lambda words: 10.5 * WORDS.index(words[0]))),
    "multi-label": Sample(one_text(lambda words: ",".join(sorted({*words} & {*WORDS[2:5]})))),
    "tagging": Sample(one_text(tags)),
    "question-answering": Sample(
        question,
        ("question", "context", "answer"),
        2,
        lambda model: model.predict([("What is fine?", "It is a fine film.")])[0]["text"],
    ),
    "reranking": Sample(
        passages,
        ("query", "passage", "label"),
        2,
        lambda model: model.predict([("How do I swim?", "How can I learn to swim?")])[0].item(),
    ),
    "retrieval": Sample(pair, ("query", "positive"), 2, cosines),
    "masked-words": Sample(
        lambda rng: [(" ".join(WORDS[: rng.integers(3, 7)]),)],
        ("text",),
        exported=lambda model: [x["word"] for x in model.predict(["A fine [MASK]."])[0][0]],
    ),
    "point": Sample(one_text(lambda x: f"{WORDS.index(x[0]) // 2} {WORDS.index(x[0]) % 2}")),
    "tags": Sample(one_text(lambda x: " ".join("X" if word == "dog" else "O" for word in x))),
}


def write_all(folder, kinds, examples=24):
    """The settings of a run that has a task of each of those kinds."""
    settings, rng = {}, np.random.default_rng(0)
    for kind in kinds:
        SAMPLES[kind].write(path := folder / f"{kind}.csv", examples, rng)
        settings[f"minbert.tasks.{kind}"] = {"train": str(path), "kind": kind}
    return settings


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def assert_close(ours, theirs):
    """Of numbers, strings, and lists and dicts of them."""
    ours, theirs = (x.tolist() if hasattr(x, "tolist") else x for x in (ours, theirs))
    if isinstance(ours, dict):
        assert_close(sorted(map(list, ours.items())), sorted(map(list, theirs.items())))
    elif isinstance(ours, list):
        for each in zip(ours, theirs, strict=True):
            assert_close(*each)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-4) if isinstance(ours, float) else theirs)
