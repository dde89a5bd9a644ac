"""The drop-in on a GPU, with each of the back ends that a card can get."""

import copy
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

from minbert_fast import BertModel, accelerate, ops
from minbert_fast.errors import FallbackWarning
from minbert_fast.ops import _layer_norm, backend
from tests.gpu.pretend import T4
from tests.models import randomised, tiny_config
from tests.ops.test_attention import check as check_attention

pytestmark = pytest.mark.filterwarnings("error:.*padded computation")
LENGTHS = torch.tensor([9, 1, 17])


@pytest.fixture(params=["triton", "before Ampere", "torch"])
def kernels(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("MINBERT_BACKEND", "torch")
    if request.param == "before Ampere":
        monkeypatch.setattr(backend, "_is_before_ampere", lambda device: True)


def pair(family="bert", **config):
    stock = randomised(transformers.AutoModel.from_config(tiny_config(family, **config))).eval()
    ours = accelerate(copy.deepcopy(stock)).cuda()
    ours.graph_replay = False  # test_replays.py holds the graphs to these passes.
    return ours, stock


def results(model, dtype=None, create_graph=False):
    ids = torch.randint(3, 100, (3, 17), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(17) < LENGTHS[:, None]
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        output = model(ids.to(model.device), mask.to(model.device))
    states = output.last_hidden_state * mask[..., None].to(model.device)
    loss = states.float().sin().sum() + output.get("pooler_output", states[:0]).float().sum()
    learnt = [param for param in model.parameters() if param.requires_grad]
    grads = torch.autograd.grad(loss, learnt, create_graph=create_graph)
    if create_graph:
        grads = torch.autograd.grad(grads[0].square().sum(), learnt[:1])
    return [
        each.detach().float().cpu() for each in (states, torch.cat([x.flatten() for x in grads]))
    ]


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


# fp16 rounds by 2^-11, and some twenty roundings lie behind a gradient.
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.float16, 5e-3)])
def test_states_and_gradients_are_stocks(on_gpu, kernels, dtype, tolerance):
    with on_gpu():
        ours, stock = pair()
        assert_close(results(ours, dtype), results(stock), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.float16, 5e-3)])
@pytest.mark.parametrize("family", ["distilbert", "electra", "mpnet", "modernbert"])
def test_the_other_families(on_gpu, kernels, family, dtype, tolerance):
    with on_gpu():
        ours, stock = pair(family)
        assert_close(results(ours, dtype), results(stock), tolerance)


def test_a_model_in_16_bits(on_gpu, kernels):
    with on_gpu():
        ours, stock = pair()
        assert_close(results(ours.half()), results(stock.half().float()), 5e-3)


def test_frozen_weights_under_autocast(on_gpu):
    with on_gpu():
        for model in (models := pair()):
            model.encoder.layer[0].requires_grad_(False)
            model.encoder.layer[1].attention.self.key.requires_grad_(False)
        assert_close(results(models[0], torch.float16), results(models[1]), 5e-3)


def test_a_gradient_penalty_under_autocast(on_gpu):
    with on_gpu():
        ours, stock = pair()
        stock.set_attn_implementation("eager")
        assert_close(results(ours, torch.float16, True), results(stock, None, True), 2e-2)


def test_activation_checkpointing_draws_the_same_dropout(on_gpu):
    with on_gpu():
        model, outcomes = pair()[0].train(), []
        for recomputes in (False, True):
            for layer in model.encoder.layer:
                layer.gradient_checkpointing = recomputes
                layer._gradient_checkpointing_func = lambda *arguments: (
                    torch.utils.checkpoint.checkpoint(
                        *arguments,
                        use_reentrant=False,
                        preserve_rng_state=False,
                        determinism_check="none",
                    )
                )
            torch.manual_seed(0)
            outcomes.append(results(model))
        assert_close(*outcomes, 1e-5)


@pytest.mark.parametrize("lengths", [[1, 17, 65], [5, 0, 33, 4], [8, 8]])
def test_torchs_attention_meets_the_oracle(lengths, monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    check_attention(torch.randn(sum(lengths), 3, 2, 16), lengths, rate=0.0)


@pytest.mark.slow
def test_torchs_kernels_compile(monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    torch.compiler.reset()
    model = randomised(BertModel(tiny_config(num_hidden_layers=1))).eval()
    expected = results(model)
    model.compile(backend="aot_eager")
    assert_close(results(model), expected, 1e-5)


@pytest.mark.slow
def test_the_norm_with_its_copy_is_registered_correctly():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, residual = torch.randn(2, 6, 8, device=device)
    vectors = torch.randn(3, 8, device=device)
    tensors = [
        each.clone().requires_grad_() for each in (x.half(), vectors[0], residual, *vectors[1:])
    ]
    arguments = *tensors, torch.tensor(5, device=device), 1e-5, 0.1, "triton"
    outcomes = torch.library.opcheck(_layer_norm._forward_with_copy.registered, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_a_head_that_reads_padding(on_gpu, kernels):
    with on_gpu():
        stock = randomised(transformers.BertForQuestionAnswering(tiny_config())).eval()
        ours, ids = accelerate(copy.deepcopy(stock)).cuda(), torch.tensor([[5, 6, 7], [8, 0, 0]])
        logits = ours(ids.cuda(), (ids > 0).cuda()).start_logits.cpu()
        assert_close([logits], [stock(ids, ids > 0).start_logits], 1e-5)


def test_torchs_kernels_drop_at_the_rate(monkeypatch):
    monkeypatch.setenv("MINBERT_BACKEND", "torch")
    ones, vector = torch.ones(500, 64), torch.ones(64)
    ids, packing = [torch.arange(500)] * 3, ops.Packing([1] * 500)
    outputs = (
        ops.attention(torch.ones(500, 3, 64, 1), packing, dropout=0.25),
        ops.embedding_layer_norm(ids, [ones] * 3, vector, vector, dropout=0.25),
        ops.add_layer_norm(ones, vector, ones, vector, 0 * vector, dropout=0.25).relu(),
    )
    for out in outputs:
        assert float((out == 0).float().mean()) == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_a_t4_makes_one_sdpa_call_a_layer_and_says_so(pretend):
    with pretend(T4).installed() as card, pytest.warns(FallbackWarning, match="capability 8.0"):
        results(pair()[0], torch.float16)
        assert backend.choose(torch.device("cuda"), torch.float16).name == "triton"
    assert card.launches["_scaled_dot_product_flash_attention_for_cpu"] == 2
    assert card.launches["layer_norm._forward"] == 4 and not card.launches["attention._forward"]


def test_a_t4_never_gets_tritons_bf16(pretend):
    with pretend(T4).installed(), pytest.warns(FallbackWarning, match="no bf16; use fp16"):
        assert backend.choose(torch.device("cuda"), torch.bfloat16).name == "torch"


def test_an_over_long_input_is_refused_on_the_host(on_gpu):
    with on_gpu():
        model, ids = BertModel(tiny_config()).cuda(), torch.ones(2, 70).long().cuda()
        with pytest.raises(IndexError, match=r"position id 69 is outside .* cut the texts to 64"):
            model(ids)
        assert model(ids, (torch.arange(70) < 5).expand(2, 70)).pooler_output.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["word", "negative word", "type", "position", "long RoBERTa"])
def test_a_bad_id_fails_on_the_device_without_a_wait(pretend, fault):
    with pretend().installed() as card:
        model = pair("roberta" if "RoBERTa" in fault else "bert")[0]
        ids, types, positions = torch.full((3, 2, 70 if "long" in fault else 5), 1)
        ids[:] = 7
        ids[1, 2] = {"word": 100, "negative word": -1}.get(fault, 7)
        types[0, 4], positions[1, 0] = 1 + (fault == "type"), 63 + (fault == "position")
        inputs = [each.cuda() for each in (ids, types, positions)]
        card.reset_counts()
        with pytest.raises(RuntimeError, match="outside its embedding table"):
            model(
                inputs[0], torch.ones_like(ids), inputs[1], None if "long" in fault else inputs[2]
            )
    assert not card.waits


def test_transformers_own_gelu_kernel_keeps_the_packed_path():
    class Gelu:
        def forward(self, x):
            return F.gelu(x)

    Gelu.forward.__qualname__ = "Gelu.forward"
    model, ids = BertModel(tiny_config()).eval(), torch.tensor([[5, 6, 0]])
    gelu = model.encoder.layer[0].intermediate.intermediate_act_fn
    # As the package `kernels` leaves it, once the model is on a GPU.
    gelu.forward, gelu._kernel_repo = (
        MethodType(Gelu.forward, gelu),
        SimpleNamespace(layer_name="Gelu"),
    )
    assert not model(ids, ids > 0).last_hidden_state[0, 2].any()
    gelu._kernel_repo.layer_name = "GeluTanh"
    with pytest.warns(FallbackWarning, match="has a hook"):
        assert model(ids, ids > 0).last_hidden_state[0, 2].any()
