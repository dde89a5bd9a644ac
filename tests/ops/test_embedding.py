import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from minbert_fast import ops
from tests.models import ROOT
from tests.ops.oracle import assert_matches, dropout_factors, random_gradient, summed
from tests.ops.test_layer_norm import formula as layer_norm_formula

ENTRIES = (50, 2, 20)


def arguments(target, tokens, width):
    ids = [torch.randint(entries, (tokens,)).to(target.device) for entries in ENTRIES]
    tables = [target.randn(entries, width) for entries in ENTRIES]
    return ids, tables, target.randn(width), target.randn(width)


@pytest.mark.parametrize("backward", [random_gradient, summed])
@pytest.mark.parametrize(("tokens", "width", "rate"), [(1, 8, 0), (129, 26, 0.1), (47, 768, 0.1)])
def test_matches_the_formula(target, tokens, width, rate, backward):
    ids, tables, weight, bias = arguments(target, tokens, width)

    def kernel(*inputs):
        return ops.embedding_layer_norm(ids, inputs[:3], *inputs[3:], dropout=rate)

    def formula(*inputs):
        out = layer_norm_formula(sum(map(F.embedding, ids, inputs[:3])), *inputs[3:])
        return out * dropout_factors(rate, torch.arange(tokens), width, out)

    assert_matches(kernel, formula, [*tables, weight, bias], backward)


def test_the_padding_row_gets_no_gradient(target):
    ids, tables, weight, bias = arguments(target, 4, 8)
    ids[0] = torch.tensor([0, 3, 3, 1], dtype=torch.int32, device=target.device)
    tables[0].requires_grad_()
    random_gradient(
        ops.embedding_layer_norm(ids, tables, weight, bias, padding_idx=(3, None, None))
    )
    assert tables[0].grad.any(1).nonzero().flatten().tolist() == [0, 1]


def test_a_row_that_every_token_uses_is_summed_in_fp32(target):
    ids, tables, weight, bias = arguments(target, 1, 8)

    def gradient(repeats):
        types = tables[1].clone().requires_grad_()
        repeated = [each.repeat(repeats) for each in ids]
        summed(ops.embedding_layer_norm(repeated, [tables[0], types, tables[2]], weight, bias))
        return types.grad

    torch.testing.assert_close(gradient(512) / 512, gradient(1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("bad_id", [-1, 50])
def test_an_id_outside_its_table(target, bad_id):
    ids, *rest = arguments(target, 3, 8)
    ids[0][1] = bad_id
    if target.device == "cuda":
        pytest.skip("it would leave the GPU unusable, so the next test has a process of its own")
    with pytest.raises(IndexError):
        ops.embedding_layer_norm(ids, *rest)


@pytest.mark.gpu
def test_an_id_outside_its_table_stops_a_gpu():
    program = (
        "import torch; from minbert_fast import ops; x = torch.ones(4, 8).cuda(); "
        "ids = [torch.tensor([0, 4]).cuda()] * 3; "
        "ops.embedding_layer_norm(ids, [x] * 3, x[0], x[0]); torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "device-side assert" in done.stderr
