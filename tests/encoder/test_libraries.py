"""Trainer, sentence-transformers and PEFT take the same steps with and without `accelerate`."""

import copy

import peft
import pytest
import sentence_transformers as sbert
import torch
import transformers
from datasets import Dataset
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import CNN, Pooling

from minbert_fast import FallbackWarning, accelerate, restore
from tests.encoder.pairs import TOLERANCE, batch
from tests.models import randomised, sample_rows
from tests.updates import assert_same_updates

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning"),
]
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
# Adam ignores a gradient's scale unless eps is large.
RECIPE = {"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1}
RECIPE |= {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
SST = sample_rows("ids-sst-train.csv")
FIRST, SECOND, DUPLICATE = map(list, zip(*sample_rows("quora-train.csv"), strict=True))


def assert_trains_the_same(load, make_trainer, packed_calls, accelerated=accelerate):
    """Returns the two trained models, ours first."""
    models, losses = [], []
    for speed_up in (accelerated, lambda model: model):
        torch.manual_seed(0)
        model = speed_up(load())
        trainer = make_trainer(model)
        start = copy.deepcopy(trainer.model.state_dict())
        trainer.train()
        models.append(trainer.model.eval())
        losses.append([each["loss"] for each in trainer.state.log_history if "loss" in each])
    assert packed_calls and len(losses[0]) == RECIPE["max_steps"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_updates(*(model.state_dict() for model in models), start)
    return models


def classifier(folder):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(folder, num_labels=5, **NO_DROPOUT)


def trainer_on_sst(model, folder, output, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Trainer drops the text column by reading the model's signature.
    rows = [{"text": text, "label": int(label), **tokenizer(text)} for text, label in SST]
    arguments = transformers.TrainingArguments(output, **RECIPE | options)
    data = Dataset.from_list(rows)
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer
    )


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("tiny_bert", {}),
        ("tiny_roberta", {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}),
    ],
)
def test_trainer(source, options, request, tmp_path, packed_calls):
    folder = request.getfixturevalue(source)

    def make_trainer(model):
        return trainer_on_sst(model, folder, tmp_path, **options)

    models = assert_trains_the_same(lambda: classifier(folder), make_trainer, packed_calls)
    ours, stock = map(make_trainer, models)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    ours.save_model(tmp_path / "saved")
    saved = classifier(tmp_path / "saved")
    assert saved.config.architectures == [type(saved).__name__]
    torch.testing.assert_close(dict(saved.state_dict()), dict(ours.model.state_dict()))


def test_trainer_with_mixed_precision(tiny_bert, tmp_path, packed_calls):
    losses = []
    for speed_up in (accelerate, lambda model: model):
        torch.manual_seed(0)
        trainer = trainer_on_sst(speed_up(classifier(tiny_bert)), tiny_bert, tmp_path, bf16=True)
        losses.append(trainer.train().training_loss)
    assert packed_calls and losses[0] == pytest.approx(
        losses[1], rel=torch.finfo(torch.bfloat16).eps
    )


@pytest.mark.parametrize(
    ("lora", "options"),
    [
        ({"target_modules": ["query", "value"]}, {}),
        ({"target_modules": "all-linear"}, {"gradient_checkpointing": True}),
        ({"target_modules": ["key", "dense"], "use_dora": True}, {}),
    ],
)
def test_lora_through_peft(lora, options, tiny_bert, tmp_path, packed_calls):
    def make_trainer(model):
        adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **lora))
        return trainer_on_sst(adapted, tiny_bert, tmp_path, **options)

    models = assert_trains_the_same(lambda: classifier(tiny_bert), make_trainer, packed_calls)
    ours, stock = models
    assert all(param.any() for name, param in ours.named_parameters() if "lora_B" in name)
    inputs = batch([[1, 1, 1], [1, 1, 0]])
    with ours.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, **TOLERANCE)
    merged = ours.merge_and_unload()
    torch.testing.assert_close(merged(**inputs).logits, stock(**inputs).logits, **TOLERANCE)


def test_accelerating_a_peft_model_with_labels_on_padding(tiny_bert, packed_calls):
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(tiny_bert)
    stock = randomised(peft.get_peft_model(tagger, peft.LoraConfig(task_type="TOKEN_CLS"))).eval()
    ours = accelerate(copy.deepcopy(stock))
    inputs = batch([[1, 1, 1], [1, 0, 0]]) | {"labels": torch.ones(2, 3, dtype=torch.long)}
    torch.testing.assert_close(ours(**inputs).loss, stock(**inputs).loss, **TOLERANCE)
    assert packed_calls == [4, 4]


def test_an_adapter_for_each_row_takes_the_stock_path(tiny_bert):
    stock = randomised(peft.get_peft_model(classifier(tiny_bert), peft.LoraConfig())).eval()
    ours = accelerate(copy.deepcopy(stock))
    inputs = batch([[1, 1, 1], [1, 0, 0]]) | {"adapter_names": ["__base__", "default"]}
    with pytest.warns(FallbackWarning, match="query has a hook"):
        assert torch.equal(ours(**inputs).logits, stock(**inputs).logits)


def test_sentence_transformer(tiny_bert, tmp_path, packed_calls):
    def load():
        return sbert.SentenceTransformer(str(tiny_bert), device="cpu", config_kwargs=NO_DROPOUT)

    def make_trainer(model):
        return sbert.SentenceTransformerTrainer(
            model,
            sbert.SentenceTransformerTrainingArguments(tmp_path, **RECIPE),
            Dataset.from_dict({"anchor": FIRST, "positive": SECOND}),
            loss=MultipleNegativesRankingLoss(model),
        )

    ours, stock = assert_trains_the_same(load, make_trainer, packed_calls)
    ours.save(str(tmp_path / "saved"), create_model_card=False)
    expected = stock.encode(FIRST, prompt="how ")
    for model in (ours, sbert.SentenceTransformer(str(tmp_path / "saved"), device="cpu")):
        torch.testing.assert_close(model.encode(FIRST, prompt="how "), expected, **TOLERANCE)


def test_cross_encoder(tiny_bert, tmp_path, packed_calls):
    def load():
        return sbert.CrossEncoder(
            str(tiny_bert), num_labels=1, device="cpu", config_kwargs=NO_DROPOUT
        )

    def make_trainer(model):
        return sbert.CrossEncoderTrainer(
            model,
            sbert.CrossEncoderTrainingArguments(tmp_path, **RECIPE),
            Dataset.from_dict({"a": FIRST, "b": SECOND, "label": list(map(float, DUPLICATE))}),
            loss=BinaryCrossEntropyLoss(model),
        )

    models = assert_trains_the_same(load, make_trainer, packed_calls)
    pairs = list(zip(FIRST, SECOND, strict=True))
    torch.testing.assert_close(*(model.predict(pairs) for model in models), **TOLERANCE)


def test_late_interaction_scores_its_masked_positions(tiny_bert):
    expansion = {"strategy": "fixed", "attend": False, "length": 16}
    stock = sbert.MultiVectorEncoder(str(tiny_bert), device="cpu")
    stock[0].query_expansion = expansion
    ours = accelerate(copy.deepcopy(stock))
    scores = [
        x.similarity(x.encode_query(FIRST[:4]), x.encode_document(SECOND)) for x in (ours, stock)
    ]
    torch.testing.assert_close(*scores, **TOLERANCE)


def test_padding_is_skipped_only_under_steps_that_mask_it(tiny_bert):
    model = sbert.SentenceTransformer(str(tiny_bert), device="cpu")
    assert not getattr(accelerate(model)[0].auto_model, "exact_padding", False)
    stock = sbert.SentenceTransformer(modules=[model[0], CNN(32, 8), Pooling(24)], device="cpu")
    ours = accelerate(copy.deepcopy(restore(stock)))
    torch.testing.assert_close(ours.encode(FIRST), stock.encode(FIRST), **TOLERANCE)
