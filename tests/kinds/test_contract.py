"""What every kind must do, from a file to predictions."""

import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from minbert_fast import Predictor
from minbert_fast.cli import app
from minbert_fast.errors import InputError
from minbert_fast.kinds import KINDS, read_task
from minbert_fast.kinds.structured import Structured
from minbert_fast.report.page import write_page
from minbert_fast.report.run_files import read_predictions
from tests.kinds.others import OTHERS
from tests.kinds.samples import SAMPLES, assert_close
from tests.training.jobs import EXACT, Run, assert_same_run
from tests.updates import assert_same_updates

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
    sample = SAMPLES[name]
    sample.write(folder / "train", 200, rng)
    rows = sample.write(folder / "dev", 30, rng)
    task = {"train": str(folder / "train"), "dev": str(folder / "dev"), "kind": name}
    # In fp32, as a saved model predicts in it.
    settings = {"minbert.tasks.own": task, "minbert.precision": "fp32"}
    run = Run(tiny_bert, folder / "start", settings, config=None)
    with pytest.MonkeyPatch.context() as patch:
        for each in OTHERS.values():
            patch.setitem(KINDS, each.name, each)
        patch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
        trained = run.but(LEARNING | {"minbert.checkpoint_every": 60}, "trained").train()
        texts = [row[0] if sample.texts == 1 else row[: sample.texts] for row in rows]
        labels = [row[-1] for row in rows] if len(sample.header) > sample.texts else None
        yield SimpleNamespace(
            name=name,
            run=run,
            trained=trained,
            model=trained.output / "model",
            dev=read_predictions(trained.output)["own"],
            file=folder / "dev",
            texts=texts,
            labels=labels,
            is_structured=issubclass(KINDS[name], Structured),
        )


def test_it_learns(case):
    assert 0.75 < case.trained.metrics["dev"]["overall"] <= 1


def test_inspect_reads_its_file(case):
    found = json.loads(command("inspect", case.file, "--kind", case.name, "--json").stdout)
    distinct = len({*case.texts}) if case.name == "retrieval" else len(case.texts)
    assert (found["examples"], found["skipped"]) == (distinct, 0) and found["kind"] in KINDS


def test_it_is_stored_whole(case):
    task = case.run.but({}, "stored").prepare().corpus.tasks["own"]
    assert type(task.kind) is KINDS[case.name]
    assert read_task(json.loads(json.dumps(task.stored()))) == task


def test_encode_undoes_decode(case):
    kind = case.dev.task.kind
    targets = case.run.but({}, "decoded").prepare().corpus.dev["own"].labels
    again = kind.encode(json.loads(json.dumps(kind.decode(targets).tolist())))
    for before, after in zip(targets, again, strict=True):
        assert_close(after, before)


def test_evaluate_gives_the_runs_score_and_all_the_others(case, monkeypatch):
    monkeypatch.setattr("minbert_fast.inference.overlap._CHUNK", 7)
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
    if case.name not in ("classes", "ordered", "score"):
        pytest.skip("no constant answer is right on every row")
    rows = map(",".join, [("text", "label"), *((text, case.labels[0]) for text in case.texts)])
    (path := tmp_path / "same.csv").write_text("\n".join(rows))
    result, main = command("evaluate", case.model, path), case.dev.task.metric.name
    assert json.loads(result.stdout)[f"constant_{main}"] == (main == "accuracy")
    assert "no better than a constant" in result.stderr
    assert "constant" not in command("evaluate", case.model, case.file).stderr


def test_predict_gives_the_runs_predictions(case):
    if case.name in ("retrieval", "masked-words"):
        pytest.skip("it is asked other questions than dev's, which its own tests do")
    kind, model = case.dev.task.kind, Predictor(case.model)
    predictions = model.predict(case.texts)
    assert_close(predictions, kind.answers(case.dev.outcome.predictions))
    lines = command("predict", case.model, case.file).stdout.splitlines()
    printed = csv.DictReader(lines) if kind.fields else map(json.loads, lines)
    for row, answer, texts in zip(printed, predictions, case.texts, strict=True):
        for key, value in kind.record(answer, [texts]).items():
            assert str(row[key]).removeprefix("'") == str(value)
    assert len(model.predict([])) == 0 and model.embed(["a"]).shape == (1, 32)


def test_a_bad_label_is_named_by_its_line(case, tmp_path):
    if case.is_structured:
        pytest.skip("it skips the row, which its own tests show")
    (path := tmp_path / "bad.csv").write_text(f"{case.file.read_text()}a dog,purple")
    refusal = command("evaluate", case.model, path).stderr
    assert f'line 32: label is "purple"; expected {case.dev.task.kind}' in refusal


def test_the_update_does_not_depend_on_how_a_batch_is_shared(case):
    # Seven rows in eight parts: one part is empty, as a rank's may be.
    run = case.run.but(EXACT | {"minbert.tasks.own.max_train_examples": 7}, "whole").train()
    parts = run.but({"gradient_accumulation_steps": 8}, "parts").train()
    start = run.but({}, "untrained").prepare().model.state_dict()
    # A softmax over the tokens ignores what is added to every one of them.
    last_biases = ("own.output.bias", "layer.1.output.LayerNorm.bias")
    ignored = last_biases if case.name == "question-answering" else ()
    assert_same_updates(parts.weights, run.weights, start, ignored=ignored)


def test_it_resumes_exactly(case):
    assert_same_run(case.trained.stopped_after(60).train(resume=True), case.trained)


def test_the_page_shows_its_errors(case):
    run = case.run.but(
        {"minbert.max_steps": 1, "minbert.fit_heads": False, "minbert.lr": 0}, "paged"
    ).train()
    write_page(run.output)
    page = (run.output / "report.html").read_text()
    assert ("<h2>own: " if case.is_structured else "<h2>own: label</h2>") in page
    assert page.split("Worst errors")[1].count("<tr>") == 1 + 10


def test_it_exports_or_says_that_it_cannot(case, tmp_path, monkeypatch):
    model, names = Predictor(case.model), {}
    if case.name in OTHERS:
        with pytest.raises(InputError, match="own has no stock form"):
            model.export(tmp_path)
        return
    exec(model.export(tmp_path), names)
    theirs, ours = names["prediction"], SAMPLES[case.name].exported(model)
    if not case.is_structured:
        theirs, ours = (case.dev.task.kind.encode([each]) for each in (theirs, ours))
    assert_close(theirs, ours)


@pytest.mark.slow
def test_its_onnx_graph_predicts_as_it_does(case, tmp_path):
    model, names = Predictor(case.model), {}
    if case.name in OTHERS:
        with pytest.raises(InputError, match="own has no ONNX form"):
            model.export(tmp_path, format="onnx")
        return
    if case.name == "score":
        # A head fitted to a random encoder's almost equal vectors magnifies fp32's rounding.
        unfitted = {"minbert.fit_heads": False, "minbert.keep_best": False, "minbert.max_steps": 20}
        model = Predictor(case.run.but(unfitted, "unfitted").train().output / "model")
    exec(model.export(tmp_path, format="onnx"), names)
    expected = SAMPLES[case.name].exported(model)
    if case.name == "tagging":
        words = ["A", "fine", "film", "."]
        kind, (entities,) = case.dev.task.kind, model.predict([words])
        expected = kind.record(entities, kind.unlabelled([json.dumps(words)]))["tags"]
    assert_close(names["prediction"], expected)


def test_in_int8_it_scores_about_the_same(case):
    result = command("evaluate", case.model, case.file, "--precision", "int8", "--compare")
    found, task = json.loads(result.stdout), case.dev.task
    if task.kind.head_class().fits_frozen_vectors:
        # Fitted to a random encoder's almost equal vectors, a head magnifies any rounding.
        assert task.metric.from_0_to_1(found[task.metric.name]) > 0.75
    else:
        assert found["loss"] == pytest.approx(found["fp32"]["loss"], rel=0.05, abs=0.005)


def test_it_goes_on_from_its_own_model_and_from_its_export(case, tmp_path):
    if case.name in OTHERS:
        pytest.skip("it has no stock form")
    Predictor(case.model).export(tmp_path)
    for start in (case.model, tmp_path)[: 1 if case.name == "score" else 2]:
        still = {"minbert.lr": 0, "minbert.max_steps": 1, "minbert.refit": False}
        run = replace(case.run, model=start).but(still, f"from-{start.name}").train()
        assert run.metrics["dev"]["overall"] == pytest.approx(
            case.trained.metrics["dev"]["overall"], abs=1e-4
        )


def test_its_export_is_used_as_it_stands(case, tmp_path):
    if case.name in OTHERS:
        pytest.skip("it has no stock form")
    Predictor(case.model).export(tmp_path)
    ours, stock = (
        json.loads(command("evaluate", x, case.file).stdout) for x in (case.model, tmp_path)
    )
    # In a ranking, the last bit decides whether two equal texts tie.
    for name in {metric.name for metric in case.dev.task.metrics} - {"spearman"}:
        assert stock[name] == pytest.approx(ours[name], rel=1e-4)
