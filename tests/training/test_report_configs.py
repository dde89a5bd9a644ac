"""configs/reports/ against the reports' own table of systems."""

import json
from dataclasses import replace

import pytest

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.settings.loading import load_config
from minbert_fast.training.storage import checkpoints
from tests.models import ROOT
from tests.training.jobs import assert_same_run

pytestmark = pytest.mark.slow


CONFIGS = ROOT / "configs"
CROSS, SIGMOID = "cross-encoder cls", "linear cls sigmoid-cross-entropy"
WU = ("linear mean cross-entropy", "difference-product mean", "cosine mean")
# The head, pooling and extras of SST, Quora and STS.
SYSTEMS = {
    "pavel-baseline": (SIGMOID, CROSS, CROSS),
    "pavel-layers": (f"{SIGMOID} hidden", f"{CROSS} hidden", f"{CROSS} hidden"),
    "pavel-layers-mnrl": (f"{SIGMOID} hidden", f"{CROSS} hidden ranking", f"{CROSS} hidden"),
    "pavel-sbert": (SIGMOID, "sbert mean", "relu-cosine mean"),
    "pavel-sbert-mnrl": (SIGMOID, "sbert mean ranking", "relu-cosine mean"),
    "pavel-cross-mnrl": (SIGMOID, f"{CROSS} ranking", CROSS),
    "pavel-mixed": (SIGMOID, CROSS, "relu-cosine mean"),
    "pavel-mixed-mnrl": (SIGMOID, f"{CROSS} ranking", "relu-cosine mean"),
    "pavel-mixed-ordinal": ("linear cls ordinal", CROSS, "relu-cosine mean"),
    "wu-baseline": ("linear pooler cross-entropy", "concatenation pooler", "dot-product pooler"),
    "wu-heads": WU,
    "wu-quora-only": WU,
    "wu-three-stages": WU,
    "wu-three-stages-regularised": WU,
}
ALL, THREE_STAGES = {*BUILT_IN}, [{"quora"}, {"quora", "sts"}, {*BUILT_IN}]


def load(name):
    return load_config(CONFIGS / "reports" / f"{name}.json")


def describe(name, chosen):
    spec = chosen.head_spec(BUILT_IN[name], 768)
    extras = {
        spec.loss: spec.loss not in ("binary-cross-entropy", "squared-error"),
        "hidden": spec.hidden == (768,),
        "ranking": chosen.ranking_weight and chosen.ranking_scale == 20,
    }
    return " ".join([spec.head, spec.pooling, *(word for word in extras if extras[word])])


def test_there_is_one_config_for_each_system_and_the_manual_names_it():
    assert {path.stem for path in (CONFIGS / "reports").iterdir()} == SYSTEMS.keys()
    rows = (ROOT / "docs" / "reports.md").read_text().splitlines()
    for name in SYSTEMS:
        (row,) = (row for row in rows if row.startswith(f"| `{name}`"))
        reported = load(name).settings.reported
        assert " / ".join(f"{getattr(reported, task):.3f}"[1:] for task in BUILT_IN) in row


@pytest.mark.parametrize("name", SYSTEMS)
def test_parts_and_hyperparameters(name):
    config = load(name)
    settings, stages = config.settings, config.settings.resolved_stages()
    assert tuple(describe(*each) for each in settings.active_tasks.items()) == SYSTEMS[name]
    recipe = config.batch_size, settings.lr, settings.head_dropout, sum(s.epochs for s in stages)
    assert settings.dropout is None
    if name.startswith("pavel"):
        assert recipe == (32, 2e-5, 0.3, 10)
        assert (settings.weight_decay, settings.sampling) == (0.01, "round-robin")
    else:
        assert recipe == (8, 1e-5, None, 15)
        regularisers = (0.1, 0.01) if name.endswith("regularised") else (0, None)
        assert {(s.weight_decay, s.proximal_radius) for s in stages} == {regularisers}
    tasks = THREE_STAGES if "three" in name else [{"quora"} if "only" in name else ALL]
    assert [{*stage.tasks} for stage in stages] == tasks
    frozen = name in ("wu-baseline", "wu-heads")
    assert settings.trainable == (["heads.*"] if frozen else ["*"])


@pytest.mark.draws_page
@pytest.mark.parametrize("config", sorted(CONFIGS.rglob("*.json")), ids=lambda path: path.stem)
def test_every_config_trains_and_writes_its_page(run, config):
    run = replace(run, config=config).train()
    assert len(run.logged("loss")) == 6 and None not in run.logged("loss")
    assert f"{run.metrics['dev']['overall']:.3f}" in (run.output / "report.html").read_text()


def test_a_run_with_an_earlier_releases_dropout_resumes_as_the_manual_says(run):
    run = replace(run, config=CONFIGS / "reports" / "pavel-mixed.json")
    earlier = {"minbert.dropout": 0.3, "minbert.head_dropout": None, "minbert.checkpoint_every": 3}
    unbroken = run.but(earlier).train()
    stopped = replace(unbroken.stopped_after(3), settings={"minbert.dropout": 0.3})
    path = stopped.output / "checkpoints/step-3/state.json"
    state, sums = json.loads(path.read_bytes()), path.with_name(checkpoints._CHECKSUMS)
    del state["identity"]["minbert.head_dropout"]  # That release had no such key.
    path.write_text(json.dumps(state))
    checksums = json.loads(sums.read_bytes()) | {path.name: checkpoints._checksum(path)}
    sums.write_text(json.dumps(checksums))
    assert_same_run(stopped.train(resume=True), unbroken)


def test_a_variant_does_not_inherit_published_scores(tmp_path):
    (path := tmp_path / "mine.json").write_text(
        f'{{"minbert": {{"extends": "{CONFIGS}/reports/wu-heads.json"}}}}'
    )
    assert load_config(path).settings.reported is None
