import pytest
import torch
from torch import nn

from minbert_fast import FallbackWarning, FusedLayerNorm
from tests.models import randomised


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("shape", [6, (4, 6), torch.Size([3, 4, 6])])
def test_it_is_torchs_layer_norm(shape, is_affine):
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


def test_past_the_kernels_width_it_says_that_torch_computes_it():
    x = torch.randn(2, 9000)
    with pytest.warns(FallbackWarning, match="above 8192"):
        assert torch.equal(FusedLayerNorm(9000)(x), nn.LayerNorm(9000)(x))
