"""Models as people publish them."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from minbert_fast import Predictor
from minbert_fast.data.tokenising import tokenise
from tests.training.jobs import assert_refused


@pytest.fixture
def folder(tiny_bert, tmp_path):
    """The model, with a vocab.txt for its only tokenizer file."""
    folder = shutil.copytree(tiny_bert, tmp_path / "start", ignore=shutil.ignore_patterns("token*"))
    ids = transformers.AutoTokenizer.from_pretrained(tiny_bert).get_vocab()
    (folder / "vocab.txt").write_text("\n".join(sorted(ids, key=ids.get)) + "\n")
    return folder


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("kind", ["BertJapanese", "Phobert", "Bertweet"])
def test_a_tokenizer_written_in_python_trains_predicts_and_exports(run, folder, tmp_path, kind):
    if kind != "BertJapanese":
        letters = "abcdefghijklmnopqrstuvwxyz"
        (folder / "vocab.txt").write_text("".join(f"{x} 1\n{x}@@ 1\n" for x in letters))
        (folder / "bpe.codes").write_text("")
    edit(folder / "tokenizer_config.json", tokenizer_class=f"{kind}Tokenizer")
    run = replace(run, model=folder).train()
    predictor = Predictor(run.output / "model")
    assert len({*predictor.probabilities(["a man", "a dog"], "sst")[:, 0]}) == 2
    predictor.export(tmp_path / "stock", "sst")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "stock")
    assert type(tokenizer).__name__ == f"{kind}Tokenizer"
    pairs = [["a", "a man is slicing an onion"], ["a", "a dog is in a film"]]
    ours, stock = tokenise(tokenizer, pairs, 9), tokenizer(*pairs, truncation=True, max_length=9)
    assert ours.ids.tolist() == [token for row in stock.input_ids for token in row]
    assert ours.cut.tolist() == [False, True]


def test_a_package_that_a_tokenizer_lacks_is_named(command, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "fugashi", None)
    settings = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}
    edit(folder / "tokenizer_config.json", **settings)
    assert_refused(command(f"--model={folder}"), "install fugashi")


def test_transposed_weights_train_as_contiguous_ones(run, folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    strided = {name: x.T.contiguous().T if x.dim() == 2 else x for name, x in weights.items()}
    torch.save(strided, folder / "pytorch_model.bin")
    other = replace(run, model=folder).but({})
    torch.testing.assert_close(other.train().weights, run.train().weights, rtol=0, atol=0)


def test_relative_positions_are_refused(command, folder):
    edit(folder / "config.json", position_embedding_type="relative_key")
    assert_refused(command(f"--model={folder}"), "position_embedding_type is relative_key")


def test_a_cased_vocabulary_that_is_lower_cased_gets_advice_that_works(run, folder):
    def has_note():
        notes = replace(run, model=folder).prepare(resume=True).corpus.notes
        return any('"do_lower_case": false' in note for note in notes)

    assert not has_note()
    words = (folder / "vocab.txt").read_text().split("\n")
    (folder / "vocab.txt").write_text("\n".join([*words[:-50], *map(str.title, words[-50:])]))
    assert has_note()
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    assert not has_note()


def test_text_in_another_script_gets_a_note(command, tmp_path):
    rows = (f"{'很好看'[: n % 3 + 1]}{'片' * n} a,{n % 2}\n" for n in range(20))
    (path := tmp_path / "reviews.csv").write_text("text,label\n" + "".join(rows))
    assert "% of the tokens are [UNK]" in command(f"--train={path}").stderr


@pytest.mark.parametrize("layers", [1, 3])
def test_a_model_that_changed_before_a_resume_gets_one_line(run, command, folder, layers):
    flags = f"--model={folder}", "--set=minbert.checkpoint_every=3"
    replace(run, model=folder).but({"minbert.checkpoint_every": 3}, run.output.name).train()
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=layers)
    transformers.BertModel(config).save_pretrained(folder)
    assert_refused(command(*flags, "--resume"), "layers or sizes have changed")
