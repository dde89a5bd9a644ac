"""What people do with a transformers model works with ours, on the packed path."""

import copy
import inspect
import pickle
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers.pytorch_utils import prune_linear_layer

from minbert_fast import FallbackWarning, FusedLayerNorm, accelerate
from tests.encoder.pairs import TOLERANCE, assert_agree, batch, results, tiny_pair

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
MASK = [[1, 1, 1, 1], [1, 1, 0, 0]]


@pytest.fixture(params=["BertModel", "accelerate"])
def pair(request):
    ours, stock = tiny_pair()
    return ours if request.param == "BertModel" else accelerate(copy.deepcopy(stock)), stock


def is_packed(model):
    return not model(**batch(MASK)).last_hidden_state[1, 2:].any()


def test_signature_keys_and_positional_arguments(pair):
    ours, stock = pair
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert list(ours.state_dict()) == list(stock.state_dict())
    arguments = *batch([[1, 1, 1]]).values(), torch.tensor([[5, 6, 7]]), None, None, None
    outputs = [model(*arguments) for model in pair]
    assert type(outputs[0]) is type(outputs[1]) and outputs[0].keys() == outputs[1].keys()
    torch.testing.assert_close(outputs[0][:], outputs[1][:], **TOLERANCE)


def test_options_from_the_config(pair):
    for model in pair:
        model.config.update({"output_hidden_states": True, "return_dict": False})
    ids = torch.randint(100, (2, 5))
    torch.testing.assert_close(*(model(ids) for model in pair), **TOLERANCE)


def test_a_loss_has_gradients_for_the_hidden_states(pair):
    inputs = batch(MASK)
    outputs = [model(**inputs, output_hidden_states=True) for model in pair]
    grads = [torch.autograd.grad(each.pooler_output.sum(), each.hidden_states) for each in outputs]
    torch.testing.assert_close(*grads, **TOLERANCE)


def test_saving_names_the_stock_class(pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["BertModel"]
    assert_agree(pair[0], loaded, batch(MASK))


def test_pruned_heads(pair):
    for model in pair:
        attention, kept = model.encoder.layer[0].attention, torch.arange(16, 32)
        for name in ("query", "key", "value"):
            setattr(attention.self, name, prune_linear_layer(getattr(attention.self, name), kept))
        attention.output.dense = prune_linear_layer(attention.output.dense, kept, dim=1)
    assert_agree(*pair, batch(MASK))


def test_default_positions_and_types_come_from_the_models_buffers(pair):
    for model in pair:
        model.embeddings.position_ids = model.embeddings.position_ids.flip(1)
        model.embeddings.token_type_ids[0, -2] = 1
    assert_agree(*pair, batch(MASK) | {"token_type_ids": None})


def test_transposed_weights(pair):
    for param in pair[0].parameters():
        param.data = param.data.t().contiguous().t()
    assert_agree(*pair, batch(MASK))


def test_new_tokens(pair):
    for model in pair:
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_agree(*pair, batch(MASK) | {"input_ids": torch.randint(100, 120, (2, 4))})


@pytest.mark.parametrize("frozen", ["embeddings", "layer.0", "query.weight", "bias", "Norm"])
def test_frozen_parameters(pair, frozen):
    for model in pair:
        for name, param in model.named_parameters():
            param.requires_grad = frozen not in name
    assert_agree(*pair, batch(MASK))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(pair, mode):
    inputs = batch(torch.arange(60) < torch.randint(1, 60, (40, 1)))  # Enough for the pool.
    with mode():
        outputs = [model(**inputs).pooler_output for model in pair]
    torch.testing.assert_close(*outputs, **TOLERANCE)
    assert not outputs[0].requires_grad
    assert_agree(*pair, batch(MASK))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype(pair, dtype):
    inputs = batch([[1, 1, 1, 1], [0, 1, 1, 0]])
    exact = results(copy.deepcopy(pair[1]).double(), inputs)[0]["pooled"]
    has_kernels = dtype == torch.bfloat16
    with nullcontext() if has_kernels else pytest.warns(FallbackWarning, match="PyTorch reference"):
        own, peers = (results(model.to(dtype), inputs)[0]["pooled"] for model in pair)
    assert own.dtype == dtype
    assert (own - exact).norm() <= 2 * (peers - exact).norm() + 1e-12


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fast_and_has_its_own_weights(pair, clone):
    copied = clone(pair[0])
    torch.nn.init.zeros_(pair[0].encoder.layer[0].output.dense.weight)
    assert is_packed(copied)
    assert_agree(copied, pair[1], batch(MASK))


@pytest.mark.slow
def test_a_pickle_opens_in_another_process(tmp_path):
    torch.save(accelerate(tiny_pair()[1]), path := tmp_path / "model.pt")
    program = (
        "import sys, torch; model = torch.load(sys.argv[1], weights_only=False); "
        "print(model(torch.tensor([[5, 6]]), torch.tensor([[1, 0]]))[0][0].any(1).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path]) == b"[True, False]\n"


@pytest.mark.slow
def test_torch_compile_soon_stops_recompiling(pair):
    torch.compiler.reset()
    compiled = copy.deepcopy(pair[0])
    compiled.compile(backend="aot_eager")
    for step, lengths in enumerate(([5, 3], [7, 2, 4], [9, 9, 3, 6], [4, 11, 2, 2, 8])):
        inputs = batch(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_agree(compiled, pair[1], inputs)
    assert is_packed(compiled)


def test_our_layer_norm_module_keeps_the_packed_path(pair):
    pair[0].embeddings.LayerNorm.__class__ = FusedLayerNorm
    assert_agree(*pair, batch(MASK))
