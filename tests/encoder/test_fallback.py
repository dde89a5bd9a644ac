"""What the packed path cannot do gives transformers' result, with one warning that says why."""

import copy
import functools
import warnings

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.models.bert import modeling_bert as bert

from minbert_fast import FallbackWarning, accelerate
from minbert_fast.errors import warn_fallback
from tests.encoder.pairs import TOLERANCE, assert_agree, batch, tiny_pair
from tests.models import needs_torchscript, tiny_config

MASK, EAGER = [[1, 1, 0], [1, 1, 1]], {"attn_implementation": "eager"}


def assert_stock(reason, models, inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = []
        for model in (models[0], *models):
            torch.manual_seed(0)
            outputs.append(model(**inputs).last_hidden_state)
    (message,) = (str(each.message) for each in caught if each.category is FallbackWarning)
    assert reason in message
    assert torch.equal(*outputs[1:])


@pytest.mark.parametrize(
    ("reason", "config", "arguments"),
    [
        ("its activation is silu", {"hidden_act": "silu"}, {}),
        ("the model is a decoder", {"is_decoder": True}, {}),
        ("the model is a decoder", {"is_causal": True}, {}),
        ("is_causal is given", {}, {"is_causal": True}),
        ("output_attentions", EAGER, {"output_attentions": True}),
        ("not [batch, length]", {}, {"attention_mask": torch.ones(2, 1, 3, 3).tril().bool()}),
        ("all padding", EAGER, {"attention_mask": torch.tensor([[1, 1, 0], [0, 0, 0]])}),
        (
            "packed in a row",
            {},
            {"attention_mask": None, "position_ids": torch.tensor([[0, 1, 0]])},
        ),
    ],
)
def test_settings_and_arguments(reason, config, arguments):
    assert_stock(reason, tiny_pair(tiny_config(**config)), batch(MASK) | arguments)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Compressed(torch.Tensor):
    """As torchao quantises: the layer stays an nn.Linear, and its weight does the work."""


def value_of(model):
    return model.encoder.layer[1].attention.self.value


def add_noise(model):
    model.train().embeddings.word_embeddings.neftune_noise_alpha = 5
    model.embeddings.word_embeddings.register_forward_hook(neftune_post_forward_hook)


CHANGES = {
    "value has a hook": lambda m: value_of(m).register_forward_hook(lambda _, x, y: 2 * y),
    "word_embeddings has a hook": add_noise,
    "Doubled": lambda m: setattr(value_of(m), "__class__", Doubled),
    "value has no bias": lambda m: setattr(value_of(m), "bias", None),
    "weight is a Compressed": lambda m: setattr(
        value_of(m), "weight", nn.Parameter(value_of(m).weight.detach().as_subclass(Compressed))
    ),
    "max_norm": lambda m: setattr(m.embeddings.word_embeddings, "max_norm", 0.1),
    "QuickGELUActivation": lambda m: setattr(
        m.encoder.layer[0].intermediate,
        "intermediate_act_fn",
        transformers.activations.QuickGELUActivation(),
    ),
    "attention is causal": lambda m: setattr(m.encoder.layer[1].attention.self, "is_causal", True),
    "its own scaling": lambda m: setattr(m.encoder.layer[0].attention.self, "scaling", 1.0),
    "dropout is a torch.nn.modules.normalization.LayerNorm": lambda m: setattr(
        m.embeddings, "dropout", nn.LayerNorm(32)
    ),
    "BertLayer's code is patched": lambda m: setattr(m.encoder.layer[0], "feed_forward_chunk", abs),
    "quantized": lambda m: torch.ao.quantization.quantize_dynamic(m, {nn.Linear}, inplace=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_submodule_takes_effect(reason):
    models = tiny_pair()
    for model in models:
        CHANGES[reason](model)
    assert_stock(reason, models, batch(MASK))


def test_a_hook_on_every_module_takes_effect():
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, output: 2 * output if isinstance(module, nn.Linear) else None
    ):
        assert_stock("every module has a hook", tiny_pair(), batch(MASK))


@pytest.mark.parametrize(
    "kind", [nn.Linear, nn.LayerNorm, bert.BertIntermediate, bert.BertEmbeddings, bert.BertModel]
)
def test_a_forward_that_is_patched_on_its_class_takes_effect(kind, monkeypatch):
    ours, stock = tiny_pair()
    accelerated, forward = accelerate(copy.deepcopy(stock)), kind.forward

    @functools.wraps(forward)
    def patched(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        return type(output)(2 * output[0]) if kind is bert.BertModel else 2 * output

    monkeypatch.setattr(kind, "forward", patched)
    for model in (ours, accelerated):
        warn_fallback.cache_clear()
        assert_stock(f"{kind.__name__}'s code is patched", (model, stock), batch(MASK))


@pytest.mark.parametrize("name", ["sdpa_cooled", "sdpa", "eager"])
def test_a_registered_attention_function_is_called(name, monkeypatch):
    def cooled(*args, scaling, **kwargs):
        return bert.eager_attention_forward(*args, scaling=scaling / 3, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, cooled)
    models = tiny_pair(tiny_config(attn_implementation=name))
    assert_stock(f"its attention, {name}, is not", models, batch([[1, 1, 1]]))


def test_the_packed_path_returns_after_a_stock_call():
    ours, stock = tiny_pair(tiny_config(**EAGER))
    with pytest.warns(FallbackWarning):
        assert_agree(ours, stock, batch(MASK) | {"output_attentions": True})
    assert not ours(**batch(MASK)).last_hidden_state[0, 2].any()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "tracer", ["fullgraph", "export", pytest.param("jit", marks=needs_torchscript)]
)
@pytest.mark.slow
def test_a_whole_trace_serves_other_masks(tracer):
    ours, stock = tiny_pair(tiny_config(return_dict=False, **EAGER))
    first, second = (tuple(batch(mask).values()) for mask in (MASK, [[1, 0, 0], [1, 1, 0]]))
    torch.compiler.reset()
    with pytest.warns(FallbackWarning, match="fullgraph|export"):
        traced = {
            "fullgraph": lambda: torch.compile(ours, fullgraph=True, backend="eager"),
            "export": lambda: torch.export.export(ours, first).module(),
            "jit": lambda: torch.jit.trace(ours, first, check_trace=False),
        }[tracer]()
        traced(*first)
    torch.testing.assert_close(traced(*second), stock(*second), **TOLERANCE)
