"""Every kind in one run."""

import pytest
import transformers

from minbert_fast import Predictor
from minbert_fast.kinds import KINDS
from tests.kinds.samples import SAMPLES, assert_close, write_all
from tests.models import randomised, tiny_config
from tests.training.jobs import EXACT, Run, assert_same_run, launch
from tests.updates import assert_same_updates

NEW = [name for name in KINDS if name not in ("classes", "ordered", "score")]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_process(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    settings = EXACT | write_all(folder, ["classes", *NEW], examples=21)
    # So short that texts take several windows.
    settings |= {"minbert.max_steps": 21, "minbert.max_length": 8, "minbert.keep_best": False}
    settings |= {"minbert.checkpoint_every": 10, "minbert.keep_checkpoints": 5}
    settings["minbert.tasks.retrieval"]["mined_negatives"] = 1
    return Run(tiny_bert, folder / "one", settings).train()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_two_ranks_give_one_processs_run_and_resume_exactly(one_process, stage):
    run = one_process.but({"zero_optimization.stage": stage}, f"stage-{stage}")
    assert (done := launch(2, "train.py", *run.flags)).returncode == 0, done.stderr
    assert {*run.logged("task")} == {"classes", *NEW}
    assert run.logged("loss") == pytest.approx(one_process.logged("loss"), rel=1e-3)
    start = one_process.but({}, f"start-{stage}").prepare().model.state_dict()
    ignored = ["question-answering.output.bias"]  # A softmax over the tokens cancels it.
    assert_same_updates(run.weights, one_process.weights, start, ignored=ignored)
    assert_close(run.metrics["dev"]["overall"], one_process.metrics["dev"]["overall"])
    if stage == 3:
        resumed = run.stopped_after(10)
        assert (done := launch(2, "train.py", *resumed.flags, "--resume")).returncode == 0, (
            done.stderr
        )
        assert_same_run(resumed, run)


@pytest.mark.parametrize("family", ["distilbert", "electra", "mpnet", "modernbert", "albert"])
def test_each_family_trains_them_and_its_exports_predict_alike(family, tiny_bert, tmp_path):
    kinds = [name for name in NEW if (family, name) != ("albert", "masked-words")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    config = tiny_config(family, vocab_size=len(tokenizer))
    randomised(transformers.AutoModelForMaskedLM.from_config(config)).save_pretrained(
        tmp_path / "start"
    )
    tokenizer.save_pretrained(tmp_path / "start")
    run = Run(tmp_path / "start", tmp_path / "run", write_all(tmp_path, kinds), config=None).train()
    for kind in kinds:

        class OfTheTask(Predictor):
            def predict(self, examples, task=kind, **options):
                return super().predict(examples, task, **options)

        model, names = OfTheTask(run.output / "model"), {}
        exec(model.export(tmp_path / kind, kind), names)
        assert_close(names["prediction"], SAMPLES[kind].exported(model))
        if (tmp_path / kind / "modules.json").exists() == (kind == "retrieval"):
            assert_close(SAMPLES[kind].exported(Predictor(tmp_path / kind)), names["prediction"])
