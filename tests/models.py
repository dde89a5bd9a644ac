"""Models and real data for tests."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
SAMPLE = ROOT / "minbert_fast" / "course" / "sample"
BERT_BASE = "google-bert/bert-base-uncased"

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="../shared/data is absent")


def tiny_config(family="bert", **changes):
    sizes = {
        "vocab_size": 100,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "max_position_embeddings": 64,
    }
    if family == "distilbert":
        sizes["hidden_dim"] = sizes.pop("intermediate_size")
    if family in ("electra", "albert"):
        sizes["embedding_size"] = 16
    if family == "modernbert":  # A query sees two tokens on each side, in the second layer.
        sizes |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
        sizes["local_attention"] = 4
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def randomised(model):
    """A fresh model's biases are 0 and its LayerNorm weights 1, which would hide their misuse."""
    with torch.no_grad():
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param)
    return model


def save_tiny_bert(folder):
    """A random BERT whose vocabulary is the bundled sample's."""
    text = " ".join(path.read_text() for path in SAMPLE.glob("*.csv")).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*re.findall(r"\w+|\S", text)})]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.BertForPreTraining(tiny_config(vocab_size=len(words)))
    randomised(model).save_pretrained(folder)
    return folder


def save_tiny_roberta(folder):
    """A random RoBERTa with no pooler and one token type, as the real one, that reads bytes."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.RobertaTokenizer(vocabulary, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokens), "type_vocab_size": 1, "max_position_embeddings": 302}
    model = transformers.RobertaForMaskedLM(tiny_config("roberta", **sizes))
    randomised(model).save_pretrained(folder)
    return folder


def same_prediction(expected):
    """Equals a class exactly, and a score up to rounding."""
    return pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected


def sample_rows(name):
    """The last columns of a bundled file: its texts and its label."""
    header, *lines = (SAMPLE / name).read_text().splitlines()
    return [line.split("\t")[-3 if "sentence2" in header else -2 :] for line in lines]
