import json
import re

import pytest

from minbert_fast.errors import InputError
from minbert_fast.settings.loading import load_config
from minbert_fast.settings.schema import Settings, Stage
from minbert_fast.settings.task import TaskSettings
from tests.models import ROOT


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def test_ds_json_keeps_the_second_default_recipe():
    default, ds = load_config(None), load_config(ROOT / "configs" / "ds.json")
    assert (default.settings.recipe, ds.settings.recipe) == ("auto", "fixed")
    assert load_config(None, default_recipe=2).settings == ds.settings
    assert default.deepspeed | {"zero_optimization": {"stage": 1}} == ds.deepspeed


def test_a_plain_deepspeed_config_gets_the_defaults(write):
    plain = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": "auto"}
    config = load_config(write("ds.json", plain), ranks=2)
    assert (config.settings, config.batch_size) == (Settings(), 8)


def test_deepspeeds_optimizer_section_is_honoured(write):
    optimizer = {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.1, 0.2], "eps": "auto"}}
    settings = load_config(write("ds.json", {"optimizer": optimizer})).settings
    assert (settings.lr, settings.betas, settings.eps) == (0.5, (0.1, 0.2), 1e-8)
    assert load_config(None, [f"optimizer={json.dumps(optimizer)}"]).settings.lr == 0.5


def test_sections_merge_lists_replace_and_the_command_line_wins(write):
    tasks, stages = {"sst": {"loss": "ordinal"}}, [{"lr": 1}, {"lr": 2}]
    write("base.json", {"minbert": {"seed": 1, "lr": 3, "tasks": tasks, "stages": stages}})
    own = {"extends": "../base.json", "tasks": {"sst": {"pooling": "max"}}, "stages": [{}]}
    child = write("sub/child.json", {"minbert": own})
    assignments = ["minbert.seed=2", "minbert.stages.0.warmup=0.5", "minbert.max_steps=1"]
    settings = load_config(child, assignments, {"max_steps": 7, "data": None}).settings
    assert settings.tasks["sst"] == TaskSettings(loss="ordinal", pooling="max")
    assert [(stage.lr, stage.warmup) for stage in settings.resolved_stages()] == [(3, 0.5)]
    assert (settings.seed, settings.max_steps) == (2, 7)


def test_a_byte_order_mark_comments_and_trailing_commas(write):
    path = write("ds.json", '\ufeff{\r\n  // Small.\r\n  "train_batch_size": 4,\r\n}\r\n')
    assert load_config(path).batch_size == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"train_batch_size": 4', "is not JSON"),
        ('{"minbert": {"lr": 1, "lr": 2}}', "lr appears twice"),
        ("[]", "one JSON object"),
        ('{"minbert": {"extends": "ds.json"}}', "extends itself"),
        ('{"minbert": {"extends": "gone.json"}}', "gone.json: no such file"),
        ('{"minbert": {"version": 2}}', "minbert.version is 2"),
        ('{"optimizer": {"type": "Lamb"}}', "only AdamW"),
    ],
)
def test_a_bad_file_names_the_cause(write, content, cause):
    with pytest.raises(InputError, match=cause):
        load_config(write("ds.json", content))


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("minbert.seed", "--set takes KEY=VALUE"),
        ("minbert.sead=1", "minbert.sead: unknown setting; did you mean seed?"),
        ("seed=1", "did you mean minbert.seed?"),
        ("minbert.lr=fast", 'minbert.lr is "fast"'),
        ("minbert.dropout=1", "minbert.dropout is 1"),
        ("minbert.tasks.imdb.head=linear", '"imdb" is not one of sst, quora, sts'),
        ("minbert.tasks.sst.head=cosine", "the cosine head takes 2 text(s), not 1"),
        ("minbert.tasks.sts.loss=ordinal", "the ordinal loss cannot serve"),
        ("minbert.tasks.sts.ranking_weight=1", "needs pairs that are labelled 0 or 1"),
        ("minbert.tasks.sts.oversample=true", "oversample needs classes"),
        ("minbert.tasks.sst.both_orders=true", "both_orders needs pairs"),
        (
            'minbert.tasks.quora={"both_orders":true,"ranking_weight":1}',
            "both_orders does not go with ranking_weight",
        ),
        ('minbert.stages=[{"tasks":[]}]', "stages.0: it has no task"),
        ('minbert.stages=[{"text_files":["a"]}]', 'text_files needs "objective": "mlm"'),
        ("minbert.tasks.overall.train=a", '"overall" is reserved'),
        ("minbert.tasks.train.train=a", '"train" is reserved'),
        ("minbert.tasks.a/b.train=a", "letters, digits"),
        ("minbert.tasks.sst.kind=score", "has fixed labels"),
        ('minbert.tasks={"a":{"train":"a"},"sst":{}}', "tasks.sst has no train file"),
        ('minbert.tasks.a={"train":"a","classes":["x","X"]}', "names one twice"),
        ('minbert.tasks.a={"train":"a","range":[2,1]}', "range is [lowest, highest]"),
        ('scheduler.params.decay_lr_rate="auto"', 'decay_lr_rate cannot be "auto"'),
        ("train_batch_size=0", "expected a whole number above 0"),
        ("gradient_clipping=-1", "gradient_clipping is -1"),
    ],
)
def test_a_bad_setting_names_the_cause(assignment, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        load_config(None, [assignment])


def test_batch_sizes_that_do_not_multiply_are_named():
    with pytest.raises(InputError, match=r"train_batch_size 20 .* 4 x 2 rank"):
        load_config(None, ["train_batch_size=20", "train_micro_batch_size_per_gpu=4"], ranks=2)


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    names = {name for section in (Settings, Stage, TaskSettings) for name in section.model_fields}
    assert not {name for name in names if f"`{name}`" not in manual}
