"""Graph replay. Without a GPU, all of it runs but the recording itself."""

import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minbert_fast import BertModel, FusedAdamW
from minbert_fast.data.tokens import Sequences
from minbert_fast.encoder import graphs, packed
from minbert_fast.errors import FallbackWarning
from minbert_fast.families import view
from minbert_fast.model.packing import pack
from tests.models import randomised, tiny_config


def tokens_of(lengths):
    lengths = np.array(lengths)
    ids = np.random.default_rng(0).integers(1, 100, lengths.sum())
    return pack(Sequences(ids, ids % 2, lengths), tiny_config())


def model_pair(device="cpu", **config):
    eager = randomised(BertModel(tiny_config(**config), add_pooling_layer=False)).to(device)
    replayed = copy.deepcopy(eager)
    replayed.graph_replay = True
    return replayed, eager


def results(model, tokens, rows):
    states = graphs.encode(view(model), tokens, rows)
    grads = torch.autograd.grad(states.sin().mean(), list(model.parameters()))
    return states, [grad.clone() for grad in grads]


@pytest.fixture
def traced(monkeypatch):
    """The real trace, run by torch's eager kernels."""
    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, mode, **k: real(f, backend="aot_eager", **k))
    monkeypatch.setattr(graphs, "_eager_reason", lambda *_: None)
    graphs._compiled.cache_clear()
    yield
    torch.compiler.set_stance("default")
    graphs._compiled.cache_clear()


@given(st.lists(st.one_of(st.integers(0, 512), st.sampled_from([1, 64, 128])), min_size=1))
def test_a_bucket_holds_its_batch_and_wastes_at_most_a_quarter(lengths):
    filled = graphs.fill_bucket(tokens_of(lengths))
    packing = filled.packing
    assert packing.lengths[: len(lengths)] == tuple(lengths)
    assert len(filled.ids) == packing.tokens <= max(64, 1.25 * sum(lengths))
    assert max(packing.lengths) <= packing.max_length


def test_an_epoch_of_sentences_needs_few_graphs():
    batches = np.random.default_rng(0).gamma(4, 6, (300, 32)).astype(int)
    packings = [graphs.fill_bucket(tokens_of(lengths)).packing for lengths in batches]
    assert len({(each.tokens, len(each), each.max_length) for each in packings}) <= 8


@pytest.mark.parametrize("first_tokens", [False, True])
@pytest.mark.slow
def test_one_trace_serves_every_batch_with_the_same_results(traced, first_tokens):
    models = [model.eval() for model in model_pair(max_position_embeddings=200)]
    for lengths in ([30, 50, 9], [3, 4, 5], [64], [150, 2, 2, 40, 7], [20] * 70):
        tokens = tokens_of(lengths)
        rows = tokens.packing.offsets[:-1] if first_tokens else None
        torch.testing.assert_close(*(results(model, tokens, rows) for model in models))
        torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_one_trace_serves_a_bias_and_a_window(traced, family):
    config = tiny_config(family, max_position_embeddings=200)
    eager = randomised(transformers.AutoModel.from_config(config)).eval()
    eager.pooler = None
    replayed = copy.deepcopy(eager)
    replayed.graph_replay = True
    for lengths in ([30, 50, 9], [3, 4, 5], [150, 2, 2, 40, 7]):
        tokens = tokens_of(lengths)
        torch.testing.assert_close(*(results(model, tokens, None) for model in (replayed, eager)))
        torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.slow
def test_the_trace_draws_new_dropout_under_autocast(traced):
    model, ids = model_pair()[0].train(), torch.randint(100, (3, 30))
    with torch.autocast("cpu", torch.bfloat16):
        first, second = (model(ids).last_hidden_state for _ in range(2))
    second.sum().backward()
    assert not torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
def test_a_run_of_many_stages_passes_torchs_limit_of_traces(traced, monkeypatch):
    models, tokens = model_pair(num_hidden_layers=1), tokens_of([3, 4])

    def stage(frozen):
        for model in models:
            for index, param in enumerate(model.eval().parameters()):
                param.requires_grad_(index != frozen)
        states = graphs.encode(view(models[0]), tokens)
        torch.testing.assert_close(states, packed.encode(view(models[1]), tokens))

    for frozen in range(10):
        stage(frozen)
    monkeypatch.setattr(graphs, "_MOST_TRACES", 10)
    with pytest.warns(FallbackWarning, match="beyond its first 10 kinds"):
        stage(10)


def test_a_cpu_says_that_it_replays_nothing():
    (model, eager), tokens = model_pair(), tokens_of([3, 4])
    with pytest.warns(FallbackWarning, match="not on a GPU"):
        assert torch.equal(
            graphs.encode(view(model.eval()), tokens), packed.encode(view(eager.eval()), tokens)
        )


@pytest.mark.gpu
def test_replays_match_the_eager_encoder():
    models = [model.eval() for model in model_pair("cuda")]
    # A shape's first call warms up, its second records and its third replays.
    for lengths in [[30, 50, 9], [31, 50, 10], [40, 2, 50], [5, 6, 7]] * 3:
        tokens = tokens_of(lengths).to("cuda")
        outcomes = [results(model, tokens, None) for model in models]
        torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-3)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model = BertModel(tiny_config()).cuda().train()
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1.0)
    ids, mask = torch.randint(100, (2, 9)).cuda(), torch.arange(9) < torch.tensor([[9], [4]])
    before = model.pooler.dense.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids, mask).pooler_output.sum().backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before, model.pooler.dense.weight)
