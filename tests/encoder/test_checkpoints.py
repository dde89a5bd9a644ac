"""Published checkpoints give the same results after `accelerate`."""

import copy

import pytest
import sentence_transformers as sbert
import torch
import transformers

from minbert_fast import accelerate
from tests import needs
from tests.encoder.pairs import (
    TOLERANCE,
    assert_agree_at_full_size,
    assert_as_near_to_float64_as_stock,
)
from tests.models import BERT_BASE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning"),
]
DISTILBERT = "distilbert/distilbert-base-uncased"
MPNET, MODERNBERT = "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"
TEXTS = ["Yes.", "Angela flew from Nairobi to Oslo for the Red Cross.", "Is it far, by any road?"]


def downloaded(load, name, **options):
    with needs.download(name):
        return load(name, **options)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", pytest.param(MPNET, marks=pytest.mark.large)]
)
def test_a_sentence_transformer(packed_calls, name):
    model = downloaded(sbert.SentenceTransformer, name)
    expected = model.encode(TEXTS)
    torch.testing.assert_close(accelerate(model).encode(TEXTS), expected, **TOLERANCE)
    assert packed_calls


def test_a_cross_encoder(packed_calls):
    model = downloaded(sbert.CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("Where did Angela fly?", text) for text in TEXTS]
    expected = model.predict(pairs)
    torch.testing.assert_close(accelerate(model).predict(pairs), expected, **TOLERANCE)
    assert packed_calls


@pytest.mark.large
def test_a_tagger(packed_calls):
    tag = downloaded(lambda name: transformers.pipeline("ner", name), "dslim/bert-base-NER")
    stock = [each for row in tag(TEXTS, batch_size=3) for each in row]
    ours = [each for row in accelerate(tag)(TEXTS, batch_size=3) for each in row]
    assert packed_calls and {"B-PER", "B-LOC", "B-ORG"} <= {each["entity"] for each in stock}
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in stock]


@pytest.mark.large
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "name",
    [
        BERT_BASE,
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        DISTILBERT,
    ],
)
def test_an_encoders_outputs_and_gradients(name, side):
    stock = downloaded(transformers.AutoModel.from_pretrained, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    assert_agree_at_full_size(accelerate(copy.deepcopy(stock)), stock, inputs)


@pytest.mark.large
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", [MPNET, MODERNBERT])
def test_past_the_window_and_the_last_bucket(name, side):
    stock = downloaded(transformers.AutoModel.from_pretrained, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    inputs = tokenizer([*TEXTS, " ".join(TEXTS * 7)], padding=True, return_tensors="pt")
    assert inputs.input_ids.shape[1] > 130
    assert_as_near_to_float64_as_stock(accelerate(copy.deepcopy(stock)), stock, inputs)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "head"),
    [
        (f"{DISTILBERT}-finetuned-sst-2-english", "SequenceClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "QuestionAnswering"),
        (DISTILBERT, "MaskedLM"),
        (MODERNBERT, "MaskedLM"),
    ],
)
def test_a_published_heads_loss(name, head, packed_calls):
    model = downloaded(getattr(transformers, f"AutoModelFor{head}").from_pretrained, name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    places = torch.tensor([1, 0, 1])
    if head == "QuestionAnswering":
        inputs |= {"start_positions": places, "end_positions": places + 1}
    else:
        words = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        inputs |= {"labels": words if head == "MaskedLM" else places}
    with torch.no_grad():
        expected = model(**inputs).loss
        torch.testing.assert_close(accelerate(model)(**inputs).loss, expected, **TOLERANCE)
    assert packed_calls
