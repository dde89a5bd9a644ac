"""At BERT's sizes, launches and waits decide a GPU's speed."""

import pytest
import torch

from tests.gpu import counts
from tests.gpu.pretend import H100, T4

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pretend")]
# The CUDA optimizer takes three launches more than the Triton one that runs here, and a clip one.
SPARE = 4


@pytest.fixture(scope="module")
def bert_base(tmp_path_factory):
    return counts.write_bert_base(tmp_path_factory.mktemp("bert-base"))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_the_plain_engine(bert_base, precision):
    launches, waits = counts.of_trainer(bert_base, counts.EAGER | {"minbert.precision": precision})
    assert 300 < launches <= 400 - SPARE and waits == 1


def test_a_replayed_step_is_one_graph_and_its_copies(bert_base):
    assert counts.of_trainer(bert_base, {}) == (5, 1)


def test_the_encoders_graphs_leave_few_launches(bert_base):
    for launches, waits in counts.of_bare_loop(True), counts.of_trainer(bert_base, counts.ZERO_1):
        assert launches < 150 and waits <= 1


@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (4, "bf16"), (4, "fp16")])
def test_zero_1_with_layer_wise_rates(bert_base, ranks, precision):
    settings = counts.ZERO_1 | counts.EAGER | {"minbert.precision": precision}
    launches, waits = counts.of_trainer(bert_base, settings, ranks=ranks)
    assert 300 < launches <= 650 - SPARE and 1 <= waits <= 2


@pytest.mark.parametrize("capability", [H100, T4])
def test_no_card_gets_more_launches_than_stock(capability):
    stock = counts.of_bare_loop(False, capability)
    for triton_problem in ("", "Triton finds no C compiler"):
        ours = counts.of_bare_loop(True, capability, triton_problem, graph_replay=False)
        assert ours.launches < 0.75 * stock.launches and ours.waits == 0


def test_the_pretend_card_counts_what_it_should(pretend):
    with pretend().installed() as card:
        x = torch.ones(3).to("cuda", non_blocking=True).requires_grad_()
        x.view(3, 1).sin().backward(torch.ones(3, 1, device="cuda"))
        assert (x.grad.is_cuda, card.launches.total(), card.waits.total()) == (True, 5, 0)
        for read in (x[0].item, x.tolist, x.cpu, x.nonzero, torch.ones(3).cuda):
            card.reset_counts()
            read()
            assert card.waits.total() == 1
        with pytest.raises(RuntimeError, match="both the card and the host"):
            x + torch.ones(3)
