"""Stock models as they stand, and the start without transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from minbert_fast import InputError, Predictor
from minbert_fast.cli import app
from minbert_fast.model.bare import Unrecognised
from minbert_fast.model.bare.encoder import BareEncoder
from minbert_fast.model.bare.tokenizer import BareTokenizer
from tests import needs
from tests.families.models import run_from
from tests.models import BERT_BASE, REAL_DATA, needs_real_data

TEXTS = ["a man is here", "the dog", "A fine film."]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
NAMES = {0: "NEGATIVE", 1: "NEUTRAL", 2: "POSITIVE"}
CLOSE = {"atol": 1e-5, "rtol": 1e-3}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def saved(tiny_bert, tmp_path):
    def save(family="bert", head="ForSequenceClassification", **config):
        return run_from(family, tiny_bert, tmp_path, head, **config).model

    return save


@torch.no_grad()
def stock_outputs(folder, examples, head="ForSequenceClassification"):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [[x] if isinstance(x, str) else x for x in examples]
    return [model(**tokenizer(*row, return_tensors="pt"))[0][0] for row in rows]


def is_bare(predictor):
    return isinstance(predictor._runner.model.bert, BareEncoder)


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "roberta", "modernbert"])
def test_a_classifier_reads_texts_or_pairs_as_under_transformers(saved, family):
    predictor = Predictor(folder := saved(family, id2label=NAMES))
    assert is_bare(predictor) == (family in ("bert", "distilbert", "electra"))
    assert predictor.tasks == ["task"] and predictor.classes() == list(NAMES.values())
    for examples in (TEXTS, PAIRS):
        logits = torch.stack(stock_outputs(folder, examples))
        np.testing.assert_allclose(predictor.probabilities(examples), logits.softmax(1), **CLOSE)
        assert predictor.predict(iter(examples)).tolist() == [
            *map(NAMES.get, logits.argmax(1).tolist())
        ]


def test_one_output_is_a_score_and_for_pairs_a_ranking(saved):
    predictor = Predictor(folder := saved(num_labels=1))
    for examples in (TEXTS, PAIRS):
        expected = torch.cat(stock_outputs(folder, examples))
        np.testing.assert_allclose(predictor.predict(examples).astype(float), expected, **CLOSE)
    assert "map" in predictor.evaluate(PAIRS, [1, 0, 1])
    assert predictor.evaluate(PAIRS, expected.tolist(), "score")["pearson"] > 0.999
    with pytest.raises(InputError, match="no task classes; it has reranking, score"):
        predictor.predict(PAIRS, "classes")


@pytest.mark.parametrize("header", ["sentence", "premise,hypothesis", "question,sentence"])
def test_the_commands_find_one_text_or_two_and_labels_by_name_or_number(saved, tmp_path, header):
    predictor = Predictor(folder := saved(id2label=NAMES))
    examples = PAIRS if "," in header else TEXTS
    expected = predictor.predict(examples).tolist()
    labels = [expected[0].lower(), *(predictor.classes().index(x) for x in expected[1:])]
    cells = [x if isinstance(x, str) else ",".join(x) for x in examples]
    rows = [f"{header},label", *map("{},{}".format, cells, labels)]
    (file := tmp_path / "rows.csv").write_text("\n".join(rows))
    printed = [x.split(",") for x in command("predict", folder, file).stdout.splitlines()[1:]]
    found = [list(map(float, x[2:])) for x in printed]
    np.testing.assert_allclose(found, predictor.probabilities(examples), **CLOSE)
    assert json.loads(command("evaluate", folder, file).stdout)["accuracy"] == 1


@pytest.mark.filterwarnings("ignore::minbert_fast.errors.FallbackWarning")
@pytest.mark.parametrize("head", ["", "ForMaskedLM", "ForPreTraining"])
@pytest.mark.parametrize("family", ["bert", "electra", "albert"])
def test_an_encoder_gives_the_mean_of_its_states(saved, family, head):
    folder = saved(family, head)
    expected = [x.mean(0) for x in stock_outputs(folder, TEXTS, "")]
    np.testing.assert_allclose(Predictor(folder).embed(TEXTS), torch.stack(expected), **CLOSE)


def test_compare_shows_what_int8_costs(saved, tmp_path):
    (file := tmp_path / "rows.csv").write_text("text,label\na man,0\nthe dog,1\na film,1")
    exact = json.loads(command("evaluate", folder := saved(), file).stdout)
    result = command("evaluate", folder, file, "--precision", "int8", "--compare")
    both = json.loads(result.stdout)
    assert both["fp32"] == exact and both["change"] == both["accuracy"] - exact["accuracy"]
    assert both["loss"] != exact["loss"] and "int8 changes accuracy by" in result.stderr
    assert "add --precision int8" in command("evaluate", folder, file, "--compare").stderr


@pytest.mark.slow
def test_prediction_imports_only_what_it_needs(model, tiny_bert, saved, tmp_path):
    absent = "transformers", "deepspeed", "matplotlib", "torch._dynamo", "duckdb"
    (file := tmp_path / "rows.csv").write_text("text\na man")
    calls = [
        ["predict", str(model), str(file), "--task", "sst"],
        ["predict", str(saved()), str(file), "--precision", "int8"],
        ["embed", str(tiny_bert), str(file), "--output", str(tmp_path / "vectors.npy")],
    ]
    program = (
        "import sys; from minbert_fast.cli import app\n"
        f"for call in {calls}: assert not app(call, standalone_mode=False)\n"
        f"assert not (found := sys.modules.keys() & {absent}), found"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.filterwarnings("ignore::minbert_fast.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("file", "change", "stays_bare"),
    [
        ("config.json", {"layer_norm_eps": 0.1}, True),
        ("config.json", {"num_hidden_layers": 1}, True),
        ("config.json", {"num_attention_heads": 4}, True),
        ("config.json", {"hidden_act": "relu"}, False),
        ("config.json", {"is_decoder": True}, False),
        ("tokenizer_config.json", {"do_lower_case": False}, True),
        ("tokenizer_config.json", {"sep_token": "[MASK]"}, False),
        ("tokenizer_config.json", {"extra_special_tokens": ["film"]}, False),
        ("tokenizer_config.json", {"split_special_tokens": True}, False),
    ],
)
def test_what_is_not_recognised_goes_to_transformers(saved, file, change, stays_bare):
    edit((folder := saved()) / file, **change)
    predictor, texts = Predictor(folder), [*TEXTS, "a [SEP] films"]
    assert is_bare(predictor) == stays_bare
    expected = torch.stack(stock_outputs(folder, texts)).softmax(1)
    np.testing.assert_allclose(predictor.probabilities(texts), expected, **CLOSE)


@pytest.mark.parametrize("change", [{"vocab_size": 9999}, {"num_hidden_layers": 3}])
def test_weights_that_do_not_fit_their_config_are_refused(saved, change):
    edit((folder := saved()) / "config.json", **change)
    with pytest.raises(InputError):
        Predictor(folder)


def test_added_words_go_to_transformers(saved):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := saved())
    tokenizer.add_tokens(["newword"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(Unrecognised):
        BareTokenizer(folder)


@pytest.fixture(
    scope="module",
    params=[
        None,
        *(
            pytest.param(x, marks=pytest.mark.large)
            for x in (BERT_BASE, MINILM, "dslim/bert-base-NER")
        ),
    ],
)
def tokenizers(request, tiny_bert):
    with needs.download(name := request.param or tiny_bert):
        return BareTokenizer(name), transformers.AutoTokenizer.from_pretrained(name)


PIECES = st.sampled_from(
    ["a ", "Man", " é", "É", "[SEP]", "[mask]", "中文", "🙂", "\u200b", "x" * 101]
)
MIXED = st.lists(PIECES | st.text(max_size=5), max_size=12).map("".join)


@given(MIXED, MIXED, st.integers(5, 30))
def test_the_bare_tokenizer_is_transformers(tokenizers, first, second, limit):
    for texts in ([first], [first, second or "a"]):
        ours, stock = (
            x(*texts, truncation=True, max_length=limit).encodings[0] for x in tokenizers
        )
        for field in ("ids", "type_ids", "offsets", "word_ids"):
            assert getattr(ours, field) == getattr(stock, field)
    assert len({(len(x), x.model_max_length) for x in tokenizers}) == 1


@needs_real_data
@pytest.mark.large
@pytest.mark.parametrize("name", [BERT_BASE, MINILM])
def test_in_int8_every_sentence_keeps_its_vector(name):
    lines = (REAL_DATA / "cs224n/ids-sst-dev.csv").read_text().splitlines()[1:]
    texts = [line.split("\t")[-2] for line in lines]
    with needs.download(name):
        vectors = [Predictor(name, precision=x).embed(texts) for x in ("fp32", "int8")]
    cosines = torch.cosine_similarity(*map(torch.from_numpy, vectors))
    assert cosines.mean() >= 0.9997
    if name == BERT_BASE and 0 < (misses := int((cosines < 0.999).sum())) <= 5:
        pytest.xfail(f"{misses} of {len(texts)} miss, as docs/serving.md says: {cosines.min():.4f}")
    assert cosines.min() >= 0.999
