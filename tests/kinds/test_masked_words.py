import json

import numpy as np
import pytest
import torch
import transformers

from minbert_fast import InputError, Predictor
from tests.kinds.samples import WORDS
from tests.training.jobs import Run

TEXTS = [" ".join(each) for each in np.random.default_rng(0).choice(WORDS, (12, 100))]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "text.txt").write_text("\n\n".join(TEXTS))
    return path


def test_plain_text_needs_its_kind(learn, file):
    with pytest.raises(InputError, match="say what they teach with --kind"):
        learn(file)
    assert learn(file, "masked-words").examples.texts == [TEXTS]


@torch.no_grad()
def test_the_loss_is_stocks_over_every_window_and_masks_change_by_step(tiny_bert, file):
    settings = {"minbert.tasks.own": {"train": str(file), "dev": str(file), "kind": "masked-words"}}
    job = Run(tiny_bert, file.with_name("run"), settings, config=None).prepare()
    spec, model, batch = job.model.specs["own"], job.model.eval(), job.evaluator.encoded["own"]
    assert batch.lengths.tolist() == [100 + 2 * 2] * 12
    stock, total = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert), 0
    for ids, places, words in batch.hidden:
        logits = stock(torch.tensor(ids)[None].long()).logits[0, places]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(words).long(), reduction="sum"
        )
    outcome = spec.evaluate([batch], lambda batch: spec.outputs(model, batch))
    assert outcome.metric(outcome) == pytest.approx(
        np.exp(float(total) / batch.mask_counts.sum()), rel=1e-4
    )
    masks = [spec.varied(batch, seed).hidden[0].places.tolist() for seed in ([1], [2], [1])]
    assert masks[0] == masks[2] != masks[1]


@pytest.mark.parametrize("model", ["tiny_bert", "tiny_roberta"])
def test_a_stock_model_fills_masks_as_the_pipeline_does(model, request, command, tmp_path):
    folder = request.getfixturevalue(model)
    fill = transformers.pipeline("fill-mask", str(folder))
    theirs = fill(f"{fill.tokenizer.mask_token} dog is{fill.tokenizer.mask_token}")
    (path := tmp_path / "x.txt").write_text("[MASK] dog is[MASK]\nno mask\n")
    first, second = map(json.loads, command("predict", folder, path).stdout.splitlines())
    assert second == {"id": "1", "masks": []}
    assert first["masks"] == [
        [
            {"word": x["token_str"].strip(), "probability": pytest.approx(x["score"], rel=1e-4)}
            for x in each
        ]
        for each in theirs
    ]


def test_a_stock_model_without_a_job_is_refused(tiny_bert, tmp_path):
    transformers.AutoModelForMultipleChoice.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    with pytest.raises(
        InputError, match="is a BertForMultipleChoice, which is not used as it stands"
    ):
        Predictor(tmp_path)
