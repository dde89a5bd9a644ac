"""The encoder's graphs give the results of its ordinary passes, whatever a program does."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.checkpoint import checkpoint

from minbert_fast import BertModel, FusedAdamW, accelerate, restore
from minbert_fast.encoder import graphs, replays
from minbert_fast.errors import FallbackWarning
from minbert_fast.ops import recording
from tests import needs
from tests.models import randomised, tiny_config

pytestmark = pytest.mark.filterwarnings("error::minbert_fast.errors.FallbackWarning")
# The first two round up to one size.
SHORT, ALSO_SHORT, LONGER = [9, 3], [4, 11], [40, 2, 30]


@pytest.fixture
def recorded(monkeypatch):
    """Grows with each shape of batch that is recorded."""
    calls, record = [], replays.Replays._record
    monkeypatch.setattr(
        replays.Replays, "_record", lambda own, call: calls.append(call.key) or record(own, call)
    )
    return calls


def pair(family="bert", **changes):
    """A model with the default setting, and the same without graphs. Both have dropout."""
    config = tiny_config(family, **{"num_hidden_layers": 1, "num_attention_heads": 1} | changes)
    model = accelerate(randomised(transformers.AutoModel.from_config(config))).train()
    model.pooler = None
    eager = copy.deepcopy(model)
    eager.graph_replay = False
    return model.cuda(), eager.cuda()


def states(model, lengths, **options):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 100, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return model(ids.cuda(), mask, **options).last_hidden_state


def loss(model, lengths):
    return states(model, lengths).float().sin().sum()


def gradients(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def assert_alike(models, program, tolerance=1e-5):
    outcomes = []
    for model in models:
        torch.manual_seed(0)
        outcomes.append([each.detach().float().cpu() for each in program(model)])
    for got, wanted in zip(*outcomes, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


def accumulate(model, batches=(SHORT, ALSO_SHORT)):
    outputs = []
    for lengths in batches:
        outputs.append(states(model, lengths))
        outputs[-1].float().sin().sum().backward()
    return *outputs, gradients(model)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "electra", "mpnet", "modernbert"]
)
def test_outputs_last_and_gradients_accumulate(on_gpu, recorded, family):
    with on_gpu():
        assert_alike(pair(family), accumulate)
    assert len(recorded) == 1


def test_backward_passes_in_any_order_and_twice(on_gpu, recorded):
    def program(model):
        losses = [loss(model, lengths) for lengths in (SHORT, LONGER, ALSO_SHORT)]
        losses[2].backward(retain_graph=True)
        (losses[0] * losses[1] * losses[2]).backward()
        return gradients(model), loss(model, SHORT)  # The next dropout is the same too.

    with on_gpu():
        assert_alike(pair(), program)
    assert len(recorded) == 2


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_steps_under_autocast_see_the_new_weights(on_gpu, recorded, family):
    def program(model):
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                value = loss(model, SHORT)
            value.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(0.5)
        return value, gradients(model)

    with on_gpu():
        assert_alike(pair(family), program, tolerance=5e-3)
    assert len(recorded) == 1


CHANGES = {
    "evaluation": lambda model: model.eval(),
    "a rate": lambda model: setattr(model.encoder.layer[0].output.dropout, "p", 0.5),
    "attention's rate": lambda model: setattr(
        model.encoder.layer[0].attention.self.dropout, "p", 0.5
    ),
    "eps": lambda model: setattr(model.embeddings.LayerNorm, "eps", 0.5),
    "the activation": lambda model: setattr(
        model.encoder.layer[0].intermediate, "intermediate_act_fn", torch.nn.ReLU()
    ),
    "frozen weights": lambda model: model.embeddings.requires_grad_(False),
    "new memory": lambda model: setattr(
        model.embeddings.LayerNorm.weight, "data", model.embeddings.LayerNorm.weight.data + 1
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_gets_a_new_graph(on_gpu, recorded, change):
    def program(model):
        loss(model, SHORT)
        CHANGES[change](model)
        return accumulate(model, [SHORT])

    with on_gpu():
        assert_alike(pair(), program)
    assert len(recorded) == 2


def test_prediction_of_first_tokens_between_steps(on_gpu, recorded):
    def program(model):
        ids = torch.tensor([[5, 6, 7], [8, 9, 0]]).cuda()
        with torch.inference_mode():
            first = model(ids, ids > 0).logits
        with torch.no_grad():
            second = model(ids + 1, ids > 0).logits
        model(ids, ids > 0).logits.sum().backward()
        return first, second, gradients(model)

    with on_gpu():
        config = tiny_config(num_hidden_layers=1, num_attention_heads=1)
        model = accelerate(randomised(transformers.BertForSequenceClassification(config))).eval()
        eager = copy.deepcopy(model)
        eager.bert.graph_replay = False
        assert_alike([model.cuda(), eager.cuda()], program)
    assert len(recorded) == 2


def test_a_gradient_penalty_has_the_forward_passs_dropout(on_gpu):
    def program(model):
        value, table = loss(model, SHORT), model.embeddings.word_embeddings.weight
        model.eval()
        (grad,) = torch.autograd.grad(value, table, create_graph=True)
        grad.square().sum().backward()
        return grad, table.grad

    with on_gpu():
        assert_alike(pair(), program, tolerance=1e-4)


def test_weights_that_move_between_the_passes(on_gpu):
    def program(model):
        value = loss(model, SHORT)
        for weight in model.parameters():
            moved_from.append(weight.data)
            weight.data = weight.data.clone()
        if model is models[0]:  # Without graphs, a saved view would go on reading the old memory.
            torch._foreach_zero_(moved_from)
        value.backward()
        return (gradients(model),)

    with on_gpu():
        moved_from, models = [], pair()
        assert_alike(models, program)


def test_a_weights_hook_runs_once_and_a_write_to_it_is_noticed(on_gpu):
    with on_gpu():
        model, seen = pair()[0], []
        weight = model.embeddings.LayerNorm.weight
        weight.register_hook(seen.append)
        loss(model, SHORT).backward()
        assert len(seen) == 1
        value = loss(model, SHORT)
        weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()


def test_copies_and_pickles_leave_the_graphs_behind(on_gpu):
    with on_gpu():
        model, count = pair()[0], len(graphs._kept)
        loss(model, SHORT).backward()
        others = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert model in graphs._kept and not any(x in graphs._kept for x in others)
        assert restore(model) not in graphs._kept
        loss(accelerate(model), SHORT).backward()
        del model
        gc.collect()
        assert len(graphs._kept) <= count


def test_a_call_on_another_thread_keeps_the_graphs_and_false_frees_them(on_gpu, monkeypatch):
    with on_gpu():
        model = pair()[0]
        loss(model, SHORT)
        monkeypatch.setattr(graphs, "threading", Mock())  # No thread is then the main one.
        loss(model, SHORT)
        assert model in graphs._kept
        model.graph_replay = False
        loss(model, SHORT)
        assert model not in graphs._kept


def with_lora(model):
    peft = needs.package("peft")
    return loss(
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["query"]), model), SHORT
    )


def with_moving_weights(model):
    weight, moved_from = model.embeddings.LayerNorm.weight, []
    for _ in range(3):
        moved_from.append(weight.data)
        weight.data = weight.data.clone()
        loss(model, SHORT)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda model: states(model, SHORT, output_hidden_states=True), "hidden states"),
        (lambda model: loss(accelerate(model, exact_padding=True), SHORT), "padded positions"),
        (lambda model: checkpoint(loss, model, SHORT, use_reentrant=False), "have hooks"),
        (with_lora, "adapters"),
        (with_moving_weights, "keep moving"),
        (lambda model: [loss(model, x) for x in (SHORT, LONGER)], "1 shapes of batch"),
    ],
    ids=["hidden states", "padding", "checkpoint", "LoRA", "moving", "shapes"],
)
def test_a_call_that_no_graph_holds_says_so(on_gpu, monkeypatch, caplog, program, cause):
    monkeypatch.setattr(recording, "MOST_GRAPHS", 1)
    monkeypatch.setattr(graphs, "_MOST_MOVES", 1)
    with on_gpu():
        program(pair()[0])
    assert "graph_replay has no effect" in caplog.text and cause in caplog.text


def test_that_is_a_warning_if_graphs_were_asked_for(on_gpu):
    with on_gpu(), pytest.warns(FallbackWarning, match="no effect, because .* hidden states"):
        model = pair()[0]
        model.graph_replay = True
        states(model, SHORT, output_hidden_states=True)


@pytest.mark.slow
def test_by_default_only_batches_that_are_small_for_the_card_are_replayed(pretend, recorded):
    with pretend(memory=2 << 20).installed():
        model = pair()[0]
        assert sum(SHORT) < graphs.most_tokens(model, model.device, torch.float32) < sum(LONGER)
        for setting, expected in ((None, 1), (True, 2)):
            model.graph_replay = setting
            accumulate(model, [SHORT, LONGER])
            assert len(recorded) == expected


@pytest.mark.slow
def test_by_default_graphs_take_little_of_the_card(pretend, caplog):
    with pretend().installed() as card, pytest.MonkeyPatch.context() as monkeypatch:
        model, reserved = pair()[0], iter(range(0, card.memory, card.memory // 8))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(reserved))
        loss(model, SHORT)
        loss(model, LONGER)
    assert "a quarter of the GPU's memory" in caplog.text


def test_a_cpu_says_that_it_replays_nothing_only_if_asked():
    model, ids = BertModel(tiny_config()).eval(), torch.tensor([[3, 4]])
    expected = model(ids).last_hidden_state
    model.graph_replay = True
    with pytest.warns(FallbackWarning, match="not on a GPU"):
        assert torch.equal(model(ids).last_hidden_state, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_long_batches_of_many_sizes_in_bf16(family):
    def program(model):
        with torch.autocast("cuda", torch.bfloat16):
            losses = [loss(model, [300, 17, 250] * count) for count in (1, 12, 3, 7, 12, 1)]
        sum(losses).backward()
        return torch.stack(losses), gradients(model)

    assert_alike(pair(family, max_position_embeddings=400, num_hidden_layers=2), program, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "shapes"), [(True, 3), (None, 0)])
def test_threads_share_a_model(recorded, caplog, setting, shapes):
    models, batches = [x.eval() for x in pair()], [SHORT, LONGER, ALSO_SHORT, [50] * 9] * 25
    models[0].graph_replay = setting

    @torch.no_grad()
    def predict(model, lengths):
        return states(model, lengths)

    with ThreadPoolExecutor(4) as threads:
        assert_alike(models, lambda model: threads.map(predict, [model] * 100, batches))
    assert len(recorded) == shapes and ("outside the main thread" in caplog.text) == (not setting)


@pytest.mark.gpu
def test_graphs_outlive_cublass_workspaces_and_other_models_graphs():
    def program(model):
        accumulate(model)
        accumulate(pair()[0])
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does.
        torch.cuda.empty_cache()
        bystander = torch.ones(1 << 26, device="cuda")
        return *accumulate(model), bystander

    assert_alike(pair(hidden_size=128, intermediate_size=4096), program)


@pytest.mark.gpu
def test_under_ddp(recorded):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        models = [torch.nn.parallel.DistributedDataParallel(model) for model in pair()]
        assert_alike(models, lambda model: accumulate(model, [SHORT, LONGER, ALSO_SHORT]))
    finally:
        dist.destroy_process_group()
    assert len(recorded) == 2


@pytest.mark.gpu
def test_another_stream_gets_no_graph(recorded, caplog):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_alike(pair(), accumulate)
    assert not recorded and "not on the default stream" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [None, False])
def test_a_step_never_waits_for_the_gpu(setting):
    model = BertModel(tiny_config()).cuda().train()
    model.graph_replay, optimizer = setting, FusedAdamW(model.parameters(), max_grad_norm=1.0)
    ids, mask = torch.randint(100, (2, 9)).cuda(), torch.arange(9) < torch.tensor([[9], [4]])
    before = model.pooler.dense.weight.clone()
    model(ids, mask)  # A recording does wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids, mask).pooler_output.sum().backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before, model.pooler.dense.weight)
