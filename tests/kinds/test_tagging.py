import json

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities

from minbert_fast import InputError, Predictor
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.windows import pieces_of
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.tagging import schemes
from minbert_fast.kinds.tagging.head import TaggingHead
from minbert_fast.kinds.tagging.kind import Tagging
from minbert_fast.kinds.tagging.units import units_of
from tests.kinds.samples import write_lines
from tests.models import REAL_DATA, needs_real_data
from tests.training.jobs import Run

WORDS = ["Zoë", "😀", "met", "Jo", "Li", "Al"]
TEXT, IOB2 = " ".join(WORDS), ["B-P", "O", "O", "B-P", "I-P", "B-P"]
SPANS = [(0, 3), (10, 15), (16, 18)]
ENTITIES = [{"start": x, "end": y, "label": "P", "text": TEXT[x:y]} for x, y in SPANS]
ANY_TAGS = st.lists(st.sampled_from(["O", *(f"{x}-{y}" for x in "BIES" for y in "ab")]))


def conll(tags, line="{}\t{}\n", between="\n"):
    return between.join(["".join(map(line.format, WORDS, tags))] * 3)


def lines(row):
    return (json.dumps(row) + "\n") * 3


def label_studio(shift=0):
    values = [
        {
            "start": x + shift * (x > 0),
            "end": y + shift * (x > 0),
            "text": TEXT[x:y],
            "labels": ["P"],
        }
        for x, y in SPANS
    ]
    result = [{"type": "labels", "value": value} for value in values]
    done = [{"was_cancelled": True, "result": []}, {"result": result}]
    return json.dumps([{"id": 1, "data": {"text": TEXT}, "annotations": done}] * 3)


FILES = {
    "IOB2": conll(IOB2),
    "IOB1": conll(["I-P", "O", "O", "I-P", "I-P", "B-P"]),
    "BIOES": conll(["S-P", "O", "O", "B-P", "E-P", "S-P"]),
    "BILOU": conll(["U-P", "O", "O", "B-P", "L-P", "U-P"]),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + conll(IOB2, "{} NN I-NP {}\n"),
    "Windows": "\ufeff" + conll(IOB2, "{}\t{}\r\n", "\t\r\n\r\n"),
    "comments": conll(IOB2, between="\n# id = 2\n"),
    "lists": lines({"tokens": WORDS, "ner_tags": IOB2}),
    "spaces": "sentence,tags\n" + f"{TEXT},{' '.join(IOB2)}\n" * 3,
    "doccano": lines({"text": TEXT, "label": [[x, y, "P"] for x, y in SPANS]}),
    "a span with a space": lines(
        {"text": TEXT, "label": [[x, min(y + 1, 18), "P"] for x, y in SPANS]}
    ),
    "doccano's relations": lines(
        {
            "text": TEXT,
            "entities": [{"start_offset": x, "end_offset": y, "label": "P"} for x, y in SPANS],
        }
    ),
    "Label Studio": label_studio(),
    "offsets in UTF-16": label_studio(shift=1),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_shows_the_kind_and_gives_the_same_entities(learn, name):
    _, examples, kind = learn(FILES[name], name="file.txt")
    assert kind.tags == ("O", "B-P", "I-P") and examples.notes == []
    assert (examples.texts, examples.labels.tolist()) == ([[TEXT] * 3], [ENTITIES] * 3)


def test_numbered_tags_need_their_names(learn):
    names, rows = ("O", "B-P", "I-P"), {"tokens": [WORDS], "ner_tags": [[1, 0, 0, 1, 2, 1]]}
    with pytest.raises(InputError, match="its tags are numbers; list their names"):
        learn(rows)
    tags = datasets.Sequence(datasets.ClassLabel(names=list(names)))
    named = datasets.Dataset.from_dict(rows).cast_column("ner_tags", tags)
    assert (
        learn(named).examples.labels[0] == learn(rows, classes=names).examples.labels[0] == ENTITIES
    )


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"text": WORDS, "label": IOB2[1:]}, "tags and words of unequal number"),
        ({"text": WORDS, "label": []}, "tags and words of unequal number"),
        ({"text": WORDS, "label": ["P"] * 6}, "a tag that is neither O nor of the form B-type"),
        ({"text": TEXT, "label": [[16, 19, "P"]]}, "a span outside its text"),
        ({"text": TEXT, "label": [[3, 0, "P"]]}, "a span outside its text"),
        ({"text": TEXT, "label": [["P", 0]]}, "labels that are neither tags nor spans"),
        (
            {"text": TEXT, "label": [{"start": 0, "end": 3, "label": "P", "text": "Al"}]},
            "a span whose text is not where its offsets say",
        ),
    ],
)
def test_a_bad_row_costs_that_row_alone(learn, tmp_path, row, fault):
    good = {"text": WORDS, "label": IOB2}
    _, examples, _ = learn(write_lines(tmp_path / "x.jsonl", [good, row, good]))
    assert examples.lines.tolist() == [1, 3]
    assert examples.notes == [f"{tmp_path}/x.jsonl: skipped 1 row with {fault} (line 2)"]


def test_a_word_a_row_is_refused(learn):
    with pytest.raises(InputError, match="each row has one word"):
        learn("text,label\nJo,B-P\nis,O\n", "tagging")


@given(ANY_TAGS)
def test_any_tags_read_as_seqeval_reads_them(tags):
    assert [(x.label, x.first, x.last) for x in schemes.runs(tags)] == get_entities(tags)


@given(ANY_TAGS, st.sampled_from([schemes.IOB2, schemes.BIOES]))
def test_written_tags_are_valid_and_read_back(tags, scheme):
    written = schemes.spelt(found := schemes.runs(tags), len(tags), scheme)
    assert schemes.runs(written) == found
    assert all(written[each.first][0] in "BS" for each in found)


@pytest.mark.parametrize("model", ["tiny_bert", "tiny_roberta"])
def test_units_are_words_and_marks_with_their_accents(model, request):
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.getfixturevalue(model))
    text = "  Cafe\u0301, the 😀 (dog)."
    bounds = units_of(text, next(pieces_of(tokenizer, [text]))).bounds
    assert [text[x:y] for x, y in bounds] == ["Cafe\u0301", ",", "the", "😀", "(", "dog", ")", "."]


@pytest.mark.parametrize("words", [1, 13, 14, 15, 24, 25, 100])
def test_windows_tag_each_word_once(tiny_bert, words):
    tokeniser = Tokeniser(transformers.AutoTokenizer.from_pretrained(tiny_bert), 16)
    text = np.random.default_rng(0).choice(["a", "dog", "film", "man"], words).tolist()
    spec = TaggingHead(Task("task", ("text",), Tagging("tags", ("O",))))
    encoded = spec.encode(tokeniser, [[" ".join(text)]], None)
    sequences = encoded.sequences
    tagged = [
        sequences.ids[x + part.tokens]
        for x, part in zip(sequences.starts, encoded.parts, strict=True)
    ]
    assert tokeniser.tokenizer.convert_ids_to_tokens(np.concatenate(tagged).tolist()) == text
    assert sequences.lengths.max() <= 16 and not len(encoded.cut_rows)


def test_a_new_head_starts_at_the_tags_frequencies(tiny_bert, tmp_path):
    (path := tmp_path / "x.conll").write_text(conll(["O", "O", "O", "B-P", "I-P", "O"]))
    settings = {"minbert.tasks.own": {"train": str(path), "dev": str(path)}}
    model = Run(tiny_bert, tmp_path / "run", settings, config=None).prepare().model
    shares = model.heads["own"].output.bias.softmax(0).tolist()
    by_tag = dict(zip(model.specs["own"].kind.tags, shares, strict=True))
    assert by_tag == pytest.approx({"O": 13 / 21, "B-P": 4 / 21, "I-P": 4 / 21})  # Each gains 1.


@pytest.fixture(scope="module")
def tagger(tiny_bert, tmp_path_factory):
    from minbert_fast import train

    rng, tags = np.random.default_rng(0), {"the": "B-x", "dog": "E-x"}
    texts = [" ".join(rng.choice(["a", "is", "the dog", "man"], 30)).split() for _ in range(40)]
    rows = [{"words": x, "tags": [tags.get(word, "O") for word in x]} for x in texts]
    options = {"lr": 1e-2, "max_steps": 40, "settings": {"minbert.max_length": 16}}
    return train(rows, model=tiny_bert, output=tmp_path_factory.mktemp("tagger") / "run", **options)


def test_offsets_point_into_a_long_text_as_it_was_typed(tagger, command, tmp_path, monkeypatch):
    monkeypatch.setattr("minbert_fast.kinds.bundles._TOKENS_AT_ONCE", 40)
    text = "  a man is The  DÖG is " * 50
    (found,) = tagger.predictor.predict([text])
    assert [text[each["start"] : each["end"]] for each in found] == ["The  DÖG"] * 50
    (path := tmp_path / "texts.txt").write_text(f"{text}\n")
    printed = command("predict", tagger.folder / "model", path).stdout
    assert json.loads(printed) == {"id": "0", "entities": found}


def test_a_word_that_the_tokenizer_drops_keeps_its_place(tagger, command, tmp_path):
    words = ["a", "\u200b", "the", "\u200b", "dog", "", "is"]
    path = write_lines(tmp_path / "x.jsonl", [{"id": 7, "words": words}, {"id": 8, "words": []}])
    first, second = map(
        json.loads, command("predict", tagger.folder / "model", path).stdout.splitlines()
    )
    assert first["tags"] == ["O", "O", "B-x", "I-x", "E-x", "O", "O"] and second["tags"] == []
    assert tagger.predictor.predict([words])[0] == first["entities"]


def test_parts_of_speech_stay_one_to_a_word(quickly, command, tmp_path):
    sentence = "".join(
        f"{n}\t{x}\t_\t{y}" + "\t_" * 6 + "\n"
        for n, x, y in [("1-2", "x", "_"), (1, "man", "N"), (2, "dog", "N"), (3, "is", "V")]
    )
    (path := tmp_path / "x.conllu").write_text(f"# text = man dog is\n{sentence}\n" * 8)
    run = quickly(path, dev=path, lr=1e-2, max_steps=20)
    first = json.loads(command("predict", run.folder / "model", path).stdout.splitlines()[0])
    assert first["tags"] == ["N", "N", "V"] and len(first["entities"]) == 3


@needs_real_data
def test_the_scores_are_seqevals_on_wnut(quickly, command, monkeypatch):
    monkeypatch.setattr(TaggingHead, "start_at_frequencies", lambda *_: None)
    path = REAL_DATA / "tasks/wnut17/dev.conll"
    # A random head gives many entities, and invalid tags. A saved model predicts in fp32.
    run = quickly(path, dev=path, lr=0, precision="fp32")
    sentences = [x for x in path.read_text().replace("\n\t\n", "\n\n").split("\n\n") if x.strip()]
    right = [[line.split("\t")[1] for line in x.strip("\n").split("\n")] for x in sentences]
    said = [
        json.loads(x)["tags"]
        for x in command("predict", run.folder / "model", path).stdout.split("\n")[:-1]
    ]
    for name in ("f1", "precision", "recall"):
        theirs = getattr(seqeval, f"{name}_score")(right, said)
        assert 0 < run.metrics["dev"]["task"][name] == pytest.approx(theirs)


@needs_real_data
@pytest.mark.large
def test_a_published_tagger_predicts_as_under_transformers(learn):
    name, examples = "dslim/bert-base-NER", learn(REAL_DATA / "tasks/wnut17/dev.conll").examples
    texts = list(map(str, examples.texts[0][:60]))
    stock = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    theirs = [[(x["start"], x["end"], x["entity_group"]) for x in each] for each in stock(texts)]
    ours = [
        [(x["start"], x["end"], x["label"]) for x in each]
        for each in Predictor(name).predict(texts)
    ]
    assert ours == theirs and sum(map(len, ours)) > 10
