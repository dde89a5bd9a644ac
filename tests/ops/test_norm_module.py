import pytest
import torch
from torch import nn

from minbert_fast import FallbackWarning, FusedLayerNorm
from tests.models import needs_torchscript, randomised


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("shape", [6, (4, 6), torch.Size([3, 4, 6])])
def test_the_kernel_is_torchs_layer_norm(as_on_a_gpu, shape, is_affine):
    stock = randomised(nn.LayerNorm(shape, 1e-3, is_affine))
    ours = FusedLayerNorm(shape, 1e-3, is_affine, memory_efficient=True)
    ours.load_state_dict(stock.state_dict())
    x, results = torch.randn(6, 4, 3).permute(2, 1, 0).requires_grad_(), []
    for norm in (ours, stock):
        out = norm(x)
        results.append((out, torch.autograd.grad(out.sin().sum(), (x, *norm.parameters()))))
    torch.testing.assert_close(*results)


def test_fp32_weights_take_a_bf16_input():
    norm, x = randomised(FusedLayerNorm(8)), torch.randn(3, 8).bfloat16()
    torch.testing.assert_close(norm(x), norm(x.float()).bfloat16())


def test_a_shape_that_only_has_the_right_size_is_an_error():
    with pytest.raises(ValueError, match=r"ends in \[4, 6\]; got \[6, 4\]"):
        FusedLayerNorm((4, 6))(torch.ones(6, 4))


def test_on_a_cpu_it_calls_torchs_kernel():
    assert FusedLayerNorm(6)(torch.randn(3, 6)).grad_fn.name() == "NativeLayerNormBackward0"


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(FusedLayerNorm, "_suits_torch", lambda self, input: False)


def test_past_the_kernels_width_it_says_that_torch_computes_it(as_on_a_gpu):
    x = torch.randn(2, 9000)
    with pytest.warns(FallbackWarning, match="above 8192"):
        assert torch.equal(FusedLayerNorm(9000)(x), nn.LayerNorm(9000)(x))


@pytest.mark.filterwarnings("ignore::minbert_fast.errors.FallbackWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model[0]),
    ],
    ids=["script", "trace", "export", "strict export", "fx"],
)
@pytest.mark.parametrize("path", ["on a CPU", "on a GPU"])
def test_a_trace_holds_a_plain_layer_norm(request, trace, path):
    if path == "on a GPU":
        request.getfixturevalue("as_on_a_gpu")
    model, (x, other) = randomised(nn.Sequential(FusedLayerNorm(6))), torch.randn(2, 3, 6)
    traced = trace(model, x)
    graph = str(getattr(traced, "inlined_graph", traced.graph))
    assert "layer_norm" in graph and "minbert::" not in graph and "minbert." not in graph
    torch.testing.assert_close(traced(other), model(other))


def test_torch_compile_keeps_the_kernel(as_on_a_gpu):
    graphs, norm = [], FusedLayerNorm(6)
    compiled = torch.compile(norm, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)
    compiled(torch.randn(3, 6))
    assert "minbert.layer_norm" in graphs[0].code


def test_a_tangent(as_on_a_gpu):
    ours, (x, tangent) = randomised(FusedLayerNorm(6)), torch.randn(2, 3, 6)
    (stock := nn.LayerNorm(6)).load_state_dict(ours.state_dict())
    with pytest.warns(FallbackWarning, match="transform"):
        torch.testing.assert_close(*(torch.func.jvp(f, (x,), (tangent,)) for f in (ours, stock)))
