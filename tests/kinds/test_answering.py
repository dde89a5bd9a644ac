import csv
import json

import numpy as np
import pytest
import torch
import transformers
from torchmetrics.functional.text import squad as squads_scores

from minbert_fast import Predictor
from minbert_fast.kinds.answering import scoring
from minbert_fast.report.run_files import read_predictions
from tests.kinds.samples import write_lines
from tests.models import REAL_DATA, needs_real_data

CONTEXT = " In 2014, 4 dogs 😀 ran, and 4 men."
SPAN = {"text": "4", "start": 10, "end": 11}
XQUAD = REAL_DATA / "tasks/xquad/dev.json"


def standard_scores(rights, answers):
    said = [{"id": str(n), "prediction_text": text} for n, text in enumerate(answers)]
    right = [{"id": str(n), "answers": {"text": texts}} for n, texts in enumerate(rights)]
    return {name: float(score) / 100 for name, score in squads_scores(said, right).items()}


def squad(*questions):
    return json.dumps(
        {"version": "2", "data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]}
    )


def rows(*cells):
    return [{"question": "how many", "context": CONTEXT} | cell for cell in cells]


@pytest.mark.parametrize(
    "content",
    [
        squad(
            {"id": "a", "question": "how many", "answers": [{"text": "4", "answer_start": 10}]},
            {"id": "b", "question": "who", "answers": [], "is_impossible": True},
        ),
        rows(
            {"answers": {"text": ["4"], "answer_start": [10]}},
            {"answers": {"text": [], "answer_start": []}},
        ),
        rows({"answers": ["4"]}, {"answers": []}),
        rows({"answer": 4}, {"answer": None}),
        f'question,context,answer,answer_start\nhow many,"{CONTEXT}",4,10\nwho,"{CONTEXT}",,\n',
    ],
)
def test_each_form_shows_the_kind_and_gives_the_same_answers(learn, content):
    _, examples, kind = learn(content)
    assert (examples.labels.tolist(), examples.notes) == ([[SPAN], []], []) and kind.may_abstain


def test_an_answer_that_is_elsewhere_is_noted(learn):
    answers = [
        {"text": text, "answer_start": at} for text, at in [("4", 10), ("4", 27), ("cats", 0)]
    ]
    _, examples, _ = learn(rows(*({"answers": [each]} for each in answers)))
    assert [each[0]["start"] for each in examples.labels] == [10, 28]
    moved, lacking = examples.notes
    assert (
        "kept 1 row with an answer that is not where its offset says" in moved
        and "(row 1)" in moved
    )
    assert "skipped 1 row with an answer that is not in the context (row 2)" in lacking


def test_it_learns_over_windows_and_to_abstain(quickly, command, tmp_path):
    rng = np.random.default_rng(0)

    def row(answer):
        words = rng.choice(["a", "is", "man"], 40).tolist()
        words.insert(rng.integers(40), answer)
        return {"question": "what", "context": " ".join(words), "answer": answer}

    data, short = (
        [row(("good dog", "")[x % 3 == 0]) for x in range(120)],
        {"minbert.max_length": 20},
    )
    run = quickly(data[:100], dev=data[100:], lr=1e-2, max_steps=80, settings=short)
    assert run.metrics["dev"]["task"]["exact_match"] == 1
    printed = command(
        "predict", run.folder / "model", write_lines(tmp_path / "x.jsonl", data[100:])
    )
    for found, wanted in zip(csv.DictReader(printed.stdout.splitlines()), data[100:], strict=True):
        span = slice(int(found["start"] or 0), int(found["end"] or 0))
        assert found["prediction"] == wanted["context"][span] == wanted["answer"]
        assert 0 < float(found["score"]) <= 1


@pytest.mark.parametrize("given", ["", "the", "The  Dog's", "dog dog, an ox", "“dog”"])
@pytest.mark.parametrize("right", ["dogs", "a dog dog", "“Dog” ox"])
def test_the_rules_are_squads(right, given):
    ours = {each.__name__: each([right], given) for each in (scoring.f1, scoring.exact_match)}
    assert ours == pytest.approx(standard_scores([[right]], [given]))


@needs_real_data
def test_the_scores_are_squads_on_xquad(quickly):
    run = quickly(XQUAD, dev=XQUAD)
    dev = read_predictions(run.folder)["task"].outcome
    rights = [[each["text"] for each in label] for label in dev.labels]
    theirs = standard_scores(rights, [each["text"] for each in dev.predictions])
    assert run.metrics["dev"]["task"] == pytest.approx(theirs | {"examples": 187}, rel=1e-5)
    assert theirs["f1"] > 0


@needs_real_data
@pytest.mark.large
@torch.no_grad()
def test_a_published_model_answers_as_under_transformers(learn):
    name, (questions, contexts) = (
        "distilbert/distilbert-base-cased-distilled-squad",
        learn(XQUAD).examples.texts,
    )
    pairs = [
        *zip(questions[::12], contexts[::12], strict=True),
        (questions[60], " ".join(dict.fromkeys(contexts[30:70]))),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForQuestionAnswering.from_pretrained(name)

    def answer(question, context):
        spans = []
        options = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}
        for window in tokenizer(question, context, **options).encodings:
            starts, ends = (x[0].tolist() for x in stock(torch.tensor([window.ids]))[:2])
            inside = [x for x, text in enumerate(window.sequence_ids) if text == 1]
            ranges = ((x, y) for x in inside for y in inside if 0 <= y - x < 30)
            spans += [
                (starts[x] + ends[y], window.offsets[x][0], window.offsets[y][1]) for x, y in ranges
            ]
        return max(spans)[1:]

    assert len(tokenizer.tokenize(pairs[-1][1])) > 1000
    assert [(x["start"], x["end"]) for x in Predictor(name).predict(pairs)] == [
        answer(*x) for x in pairs
    ]
