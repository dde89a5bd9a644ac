import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minbert_fast import BertModel
from minbert_fast.errors import InputError
from tests import needs
from tests.models import randomised, tiny_config


@pytest.fixture
def weights(tmp_path):
    randomised(transformers.BertModel(tiny_config())).save_pretrained(tmp_path)
    return load_file(tmp_path / "model.safetensors")


def test_loads_the_original_berts_names(weights, tmp_path):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    save_file({old(name): each for name, each in weights.items()}, tmp_path / "model.safetensors")
    loaded = BertModel.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(dict(loaded), weights, rtol=0, atol=0)


def test_a_missing_tensor_is_never_random(weights, tmp_path):
    del weights["encoder.layer.1.output.dense.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"encoder\.layer\.1\.output\.dense\.bias"):
        BertModel.from_pretrained(tmp_path)


def test_stock_transformers_loads_what_we_save(weights, tmp_path):
    BertModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "ours")
    stock = transformers.AutoModel.from_pretrained(tmp_path / "ours")
    assert type(stock) is transformers.BertModel
    torch.testing.assert_close(dict(stock.state_dict()), weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_public_imports_do_not_load_deepspeed():
    needs.package("duckdb")  # Predictor's label rules come from the readers.
    program = "from minbert_fast import *; import sys; print('deepspeed' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("keyword", ["pretrained_model_name_or_path", "name"])
def test_the_folder_may_be_given_by_keyword(weights, tmp_path, keyword):
    loaded = BertModel.from_pretrained(**{keyword: tmp_path}, dtype=torch.float32).state_dict()
    torch.testing.assert_close(dict(loaded), weights, rtol=0, atol=0)
