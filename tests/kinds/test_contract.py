"""What every kind must do, from a file to predictions."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from minbert_fast import Predictor
from minbert_fast.cli import app
from minbert_fast.errors import InputError
from minbert_fast.kinds import KINDS, read_task
from minbert_fast.report.page import write_page
from minbert_fast.report.run_files import read_predictions
from tests.kinds.others import OTHERS
from tests.training.jobs import EXACT, Run, assert_same_run
from tests.updates import assert_same_updates

WORDS = ("a", "the", "film", "man", "dog", "is")
# A label that a tiny model can learn from the words. A new kind needs a line here.
LABELS = {
    "classes": lambda words: words[0],
    "ordered": lambda words: WORDS.index(words[0]) // 2,
    "score": lambda words: 10.5 * WORDS.index(words[0]),
    "point": lambda words: f"{WORDS.index(words[0]) // 2} {WORDS.index(words[0]) % 2}",
    "tags": lambda words: " ".join("X" if word == "dog" else "O" for word in words),
}
LEARNING = {
    "minbert.max_steps": 80,
    "minbert.lr": 1e-2,
    "minbert.dropout": 0,
    "train_batch_size": 16,
}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module", params=[*KINDS, *OTHERS])
def case(request, tiny_bert, tmp_path_factory):
    name, folder, rng = request.param, tmp_path_factory.mktemp("kind"), np.random.default_rng(0)
    for split, count in (("train", 200), ("dev", 30)):
        texts = [rng.choice(WORDS, rng.integers(1, 5)).tolist() for _ in range(count)]
        rows = [(" ".join(words), str(LABELS[name](words))) for words in texts]
        (folder / split).write_text("\n".join(map(",".join, [("text", "label"), *rows])))
    task = {"train": str(folder / "train"), "dev": str(folder / "dev"), "kind": name}
    # In fp32, as a saved model predicts in it.
    settings = {"minbert.tasks.own": task, "minbert.precision": "fp32"}
    run = Run(tiny_bert, folder / "start", settings, config=None)
    with pytest.MonkeyPatch.context() as patch:
        for each in OTHERS.values():
            patch.setitem(KINDS, each.name, each)
        patch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
        trained = run.but(LEARNING | {"minbert.checkpoint_every": 60}, "trained").train()
        texts, labels = zip(*rows, strict=True)
        yield SimpleNamespace(
            name=name,
            run=run,
            trained=trained,
            model=trained.output / "model",
            dev=read_predictions(trained.output)["own"],
            file=folder / "dev",
            texts=texts,
            labels=labels,
        )


def test_it_learns(case):
    assert 0.75 < case.trained.metrics["dev"]["overall"] <= 1


def test_inspect_reads_its_file(case):
    found = json.loads(command("inspect", case.file, "--kind", case.name, "--json").stdout)
    assert found["examples"] == 30 and found["kind"] in KINDS


def test_it_is_stored_whole(case):
    task = case.run.but({}, "stored").prepare().corpus.tasks["own"]
    assert type(task.kind) is KINDS[case.name]
    assert read_task(json.loads(json.dumps(task.stored()))) == task


def test_encode_undoes_decode(case):
    kind = case.dev.task.kind
    targets = kind.stack(list(map(kind.parse, case.labels)))
    again = kind.encode(json.loads(json.dumps(kind.decode(targets).tolist())))
    for before, after in zip(targets, again, strict=True):
        np.testing.assert_allclose(after, before)


def test_evaluate_gives_the_runs_score_and_all_the_others(case, monkeypatch):
    monkeypatch.setattr("minbert_fast.inference.runner._CHUNK", 7)
    printed, outcome = (
        json.loads(command("evaluate", case.model, case.file).stdout),
        case.dev.outcome,
    )
    for metric in case.dev.task.kind.metrics:
        assert printed[metric.name] == pytest.approx(metric(outcome), rel=1e-4)
    main = outcome.metric.name
    assert printed[main] == pytest.approx(case.trained.metrics["dev"]["own"][main], rel=1e-4)
    assert printed["loss"] == pytest.approx(outcome.losses.mean(), rel=1e-3)
    assert Predictor(case.model).evaluate(case.texts, case.labels)[main] == printed[main]


def test_evaluate_warns_of_a_model_that_a_constant_beats(case, tmp_path):
    if case.name in OTHERS:
        pytest.skip("it has no constant answer")
    rows = map(",".join, [("text", "label"), *((text, case.labels[0]) for text in case.texts)])
    (path := tmp_path / "same.csv").write_text("\n".join(rows))
    result, main = command("evaluate", case.model, path), case.dev.task.metric.name
    assert json.loads(result.stdout)[f"constant_{main}"] == (main == "accuracy")
    assert "no better than a constant" in result.stderr
    assert "constant" not in command("evaluate", case.model, case.file).stderr


def test_predict_gives_the_runs_predictions(case):
    kind, model = case.dev.task.kind, Predictor(case.model)
    predictions = model.predict(case.texts)
    for ours, stored in zip(kind.encode(predictions), case.dev.outcome.predictions, strict=True):
        np.testing.assert_allclose(ours, stored, atol=1e-4)
    printed = csv.DictReader(command("predict", case.model, case.file).stdout.splitlines())
    cells = [row["prediction"].removeprefix("'") for row in printed]
    assert cells == [str(kind.cell(each)) for each in predictions]
    assert len(model.predict([])) == 0 and model.embed(["a"]).shape == (1, 32)


def test_a_bad_label_is_named_by_its_line(case, tmp_path):
    (path := tmp_path / "bad.csv").write_text(f"{case.file.read_text()}\na dog,purple")
    refusal = command("evaluate", case.model, path).stderr
    assert f'line 32: label is "purple"; expected {case.dev.task.kind}' in refusal


def test_the_update_does_not_depend_on_how_a_batch_is_shared(case):
    # Seven rows in eight parts: one part is empty, as a rank's may be.
    run = case.run.but(EXACT | {"minbert.tasks.own.max_train_examples": 7}, "whole").train()
    parts = run.but({"gradient_accumulation_steps": 8}, "parts").train()
    start = run.but({}, "untrained").prepare().model.state_dict()
    assert_same_updates(parts.weights, run.weights, start)


def test_it_resumes_exactly(case):
    assert_same_run(case.trained.stopped_after(60).train(resume=True), case.trained)


def test_the_page_shows_its_errors(case):
    run = case.run.but({"minbert.max_steps": 1, "minbert.fit_heads": False}, "paged").train()
    write_page(run.output)
    assert "<h2>own: label</h2>" in (page := (run.output / "report.html").read_text())
    assert page.count('<td class="text">') == 10


def test_it_exports_or_says_that_it_cannot(case, tmp_path, monkeypatch):
    model, names = Predictor(case.model), {}
    if case.name in OTHERS:
        with pytest.raises(InputError, match="own has no stock form"):
            model.export(tmp_path)
        return
    exec(model.export(tmp_path), names)
    theirs = case.dev.task.kind.encode([names["prediction"]])
    ours = case.dev.task.kind.encode(model.predict(["A fine film."]))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
