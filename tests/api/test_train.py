"""`train`, on each form that data may take."""

import gc
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers

import minbert_fast
from minbert_fast import InputError
from minbert_fast.report.run_files import read_history
from tests import needs
from tests.models import ROOT, SAMPLE

COLUMNS = {
    "body": [f"{word} film {index}" for index, word in enumerate(["a", "the"] * 20)],
    "verdict": ["good", "bad"] * 20,
}
FRAME = pd.DataFrame(COLUMNS)


@pytest.fixture
def train(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)
    gc.freeze()
    return partial(minbert_fast.train, model=tiny_bert, text="body", label="verdict")


def weights(run):
    return (run.folder / "model" / "model.safetensors").read_bytes()


def notes(run):
    return "\n".join(read_history(run.folder)["notes"])


@pytest.mark.parametrize(
    "table",
    [
        lambda: FRAME,
        lambda: FRAME.set_axis(range(80, 0, -2)).astype({"verdict": "category"}),
        lambda: FRAME.to_dict("records"),
        lambda: COLUMNS,
        lambda: {name: np.array(cells) for name, cells in COLUMNS.items()},
        lambda: needs.package("datasets").Dataset.from_dict(COLUMNS).with_format("torch"),
    ],
    ids=["frame", "odd index", "dicts", "columns", "arrays", "dataset"],
)
def test_a_table_trains_as_its_file_does(train, table):
    FRAME.to_csv("rows.csv", index=False)
    assert weights(train(table())) == weights(train(Path("rows.csv")))


def test_the_run_has_its_metrics_its_folder_and_a_model_that_learnt(train):
    run = train(FRAME, dev=FRAME, lr=3e-3, epochs=20, batch_size=8, task="films")
    assert run.metrics == json.loads((run.folder / "metrics.json").read_text())
    assert run.folder.parent == Path("runs").absolute() and "accuracy" in repr(run)
    assert run.metrics["train"]["steps"] == 100 and run.metrics["dev"]["films"]["accuracy"] == 1
    for examples in (FRAME[["body"]], FRAME["body"], FRAME, FRAME.to_dict("records")):
        assert run.predictor.predict(examples).tolist() == COLUMNS["verdict"]
    with pytest.raises(InputError, match="expected the column body, or the texts alone"):
        run.predictor.predict(FRAME.rename(columns={"body": "other"}))


@pytest.mark.parametrize("labels", [[False, True], [3, 7], ["1", "2"], [0.5, 1.5], [0.0, 1.0]])
def test_predictions_equal_the_tables_own_labels(train, labels):
    run = train(FRAME.assign(verdict=labels * 20), kind="classes")
    assert run.predictor.classes() == labels
    names = {}
    exec(run.predictor.export("stock"), names)
    assert [names["prediction"]] == run.predictor.predict(["A fine film."]).tolist()


def test_missing_cells_are_skipped_and_named_by_row(train):
    frame = FRAME.assign(verdict=pd.array([0, 1] * 20, "Int64"))
    frame.loc[3, "verdict"], frame.loc[5, "body"], frame.loc[8, "verdict"] = pd.NA, None, 9
    said = notes(train(frame, ignore_label=9))
    assert "data: skipped 2 rows without a label or a text (rows 3, 5)" in said
    assert 'data: skipped 1 row with "9" for no label (row 8)' in said


def test_a_class_label_of_minus_one_is_no_label(train):
    datasets = needs.package("datasets")
    data = datasets.Dataset.from_dict(COLUMNS | {"verdict": [0, 1, 1, -1] * 10})
    run = train(data.cast_column("verdict", datasets.ClassLabel(names=["bad", "good"])))
    assert run.predictor.classes() == [0, 1] and "skipped 10 rows" in notes(run)
    with pytest.raises(
        InputError, match=r"holds the tables train; give one, such as data\['train'\]"
    ):
        train(datasets.DatasetDict(train=data))


@pytest.mark.parametrize(
    ("data", "keywords", "cause"),
    [
        (None, {}, "data is None"),
        (FRAME["body"], {}, "data is of the type Series"),
        (["a", "b"], {}, "data, row 0 is 'a'; expected a dict"),
        (FRAME[:0], {}, "data is empty"),
        ({"body": ["a"], "verdict": [1, 2]}, {}, "body has 1, verdict has 2"),
        (FRAME.assign(body=b"a"), {}, "row 0: body holds bytes"),
        (FRAME, {"text": "words"}, 'columns are ["body", "verdict"]; choose with text='),
        (FRAME.assign(verdict=range(40)), {}, "say which with kind="),
        (FRAME, {"dev": FRAME.assign(verdict="odd")}, 'dev, row 0: verdict is "odd"'),
        (FRAME, {"resume": True}, "resume=True needs the run's folder as output="),
        (FRAME, {"output": ROOT}, "add resume=True to go on, or choose another output="),
        (FRAME, {"epochs": -1}, "epochs is -1"),
        (FRAME, {"settings": {"minbert.sead": 1}}, "did you mean seed?"),
        (FRAME, {"config": {"minbert": {"seed": print}}}, "a setting cannot be <built-in"),
        ("gone.csv", {}, "gone.csv: no such file"),
    ],
)
def test_a_fault_is_an_exception_that_names_keywords(train, data, keywords, cause):
    with pytest.raises(InputError) as raised:
        train(data, **keywords)
    assert cause in str(raised.value) and "--" not in str(raised.value)
    assert not Path("runs").exists()


def test_a_config_as_a_dict_is_left_as_it_was(train):
    config = {"minbert": {"extends": str(ROOT / "configs/zero2.json"), "max_steps": 2}}
    run = train(FRAME, config=config, batch_size=np.int64(4), lr=np.float32(0.5))
    assert [run.metrics["train"][key] for key in ("zero_stage", "steps", "batch_size")] == [2, 2, 4]
    assert list(config["minbert"]) == ["extends", "max_steps"]


def test_a_folder_stands_for_the_built_in_tasks(train):
    run = train(SAMPLE, text=None, label=None, max_steps=1)
    assert run.predictor.tasks == ["sst", "quora", "sts"]


def test_a_failed_run_frees_its_folder_and_transformers_logging(train):
    transformers.logging.set_verbosity_warning()
    with pytest.raises(InputError, match="try a lower lr="):
        train(FRAME, output="run", lr=1e30, max_steps=20)
    assert train(FRAME, output="run", epochs=1, resume=True).metrics["train"]["steps"] == 2
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
